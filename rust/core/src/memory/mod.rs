pub(crate) mod cost;
pub(crate) mod growth;
pub(crate) mod reserve;
pub(crate) mod spec;
