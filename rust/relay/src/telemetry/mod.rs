pub(crate) mod histogram;
pub(crate) mod record;
pub(crate) mod stats;
