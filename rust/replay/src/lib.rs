//! Replays seeded workloads and traces, on a virtual clock or over HTTP.
//!
//! A [`ReplayConfig`] fixes the requests and the [`fleet`]. [`run_virtual`] plays them through a [`Router`]
//! against simulated engines, much faster than real time. [`run_http`] sends the very same requests to a URL.
//! Both return a [`Report`].

mod config;
mod error;
mod fleet;
mod gateway;
mod http;
mod report;
mod router;
mod virtual_clock;
mod workload;

pub use config::{ReplayConfig, Workload};
pub use error::ReplayError;
pub use fleet::fleet;
pub use gateway::VirtualGateway;
pub use http::{HttpEndpoint, TENANT_HEADER, run_http};
pub use report::{Percentiles, PromptBucket, Report, Summary};
pub use router::{
    Arrival, BackendFacts, ReportedUsage, RequestId, RequestKind, RoundRobin, Router, RouterAction, Scrape,
    StreamChunk,
};
pub use virtual_clock::run_virtual;

/// How often a run asks its caller whether to stop.
const STOP_POLL: std::time::Duration = std::time::Duration::from_millis(100);
