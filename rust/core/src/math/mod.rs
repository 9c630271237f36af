//! General-purpose statistics that know nothing of requests or backends.

mod kalman;
mod rate;

pub(crate) use kalman::{KalmanFit, Prior};
pub(crate) use rate::RecentRate;
