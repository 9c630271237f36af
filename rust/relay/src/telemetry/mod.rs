//! What the gateway reports of itself: counters for Prometheus, and a record of each call for the access log.

pub(crate) mod access_log;
mod histogram;
mod record;
mod snapshot;
mod stats;

pub(crate) use record::{AttemptRecord, CallRecord};
pub use snapshot::GatewaySnapshot;
pub(crate) use stats::{BackendStats, GatewayStats, TenantStats};
