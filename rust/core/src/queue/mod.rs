pub(crate) mod lanes;
pub(crate) mod pass;
