//! Why a replay gave no report.

use std::path::PathBuf;

/// A problem with the run as a whole. A request that fails is not one: the report counts it.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("{field} {problem}")]
    Setting { field: &'static str, problem: String },
    #[error("replica {index} of the fleet: {source}")]
    Replica { index: usize, source: kvgate_sim::ConfigError },
    #[error("cannot use the trace {}: {problem}", path.display())]
    Trace { path: PathBuf, problem: String },
    #[error("{}, line {line}: {problem}", path.display())]
    TraceLine { path: PathBuf, line: usize, problem: String },
    /// A URL that the run depends on did not answer as it should.
    #[error("{url}: {problem}")]
    Endpoint { url: String, problem: String },
    #[error("cannot start the load generator: {0}")]
    Runtime(#[source] std::io::Error),
    /// The router broke the contract of [`crate::Router`].
    #[error("the router {0}")]
    Router(String),
    #[error("the scenario of seed {seed}: {source}")]
    Scenario { seed: u64, source: Box<ReplayError> },
    /// `should_stop` returned true.
    #[error("the replay was interrupted")]
    Stopped,
}

impl ReplayError {
    pub(crate) fn setting(field: &'static str, problem: impl Into<String>) -> Self {
        Self::Setting { field, problem: problem.into() }
    }
}
