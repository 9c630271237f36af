pub(crate) mod gates;
pub(crate) mod offer;
