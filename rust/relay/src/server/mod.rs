pub(crate) mod bridge;
pub(crate) mod listener;
