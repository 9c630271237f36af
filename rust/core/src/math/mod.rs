pub(crate) mod kalman;
pub(crate) mod rate;
