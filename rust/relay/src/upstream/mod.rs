pub(crate) mod client;
pub(crate) mod deadline;
pub(crate) mod driver_waker;
pub(crate) mod token_count;
