pub(crate) mod attempt;
pub(crate) mod call;
pub(crate) mod overflow;
pub(crate) mod prepare;
pub(crate) mod reply;
pub(crate) mod retry;
pub(crate) mod upload;
