//! What the operator chooses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumString, IntoStaticStr, VariantArray, VariantNames};

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Policy {
    #[default]
    Prefix,
    RoundRobin,
    LeastLoad,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Admission {
    /// Reserve the output that a request is expected to produce.
    #[default]
    Predictive,
    /// Reserve all the output that it may produce.
    Strict,
    /// Count everything and hold nothing back.
    Off,
    /// As `Off`, and count the requests that prediction would have held back.
    Observe,
}

impl Admission {
    pub(crate) fn holds_back(self) -> bool {
        matches!(self, Self::Predictive | Self::Strict)
    }
}

/// Earlier classes are served first.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Deserialize,
    Serialize,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    EnumCount,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

/// Seconds to the first token. A class's target outranks a model's, which outranks the default.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TtftTargets {
    pub default: Option<f64>,
    pub models: BTreeMap<String, f64>,
    pub classes: BTreeMap<Priority, f64>,
}

impl TtftTargets {
    pub(crate) fn is_empty(&self) -> bool {
        self.default.is_none() && self.models.is_empty() && self.classes.is_empty()
    }

    pub(crate) fn get(&self, model: Option<&str>, class: Priority) -> Option<f64> {
        self.classes.get(&class).or_else(|| self.models.get(model?)).copied().or(self.default)
    }
}

/// A part of the scheduler that a replay can switch off, to show what it earns.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mechanism {
    LearnedLengths,
    LearnedSpeeds,
    BacklogGate,
    Pacing,
    CheapFirst,
    LookAhead,
    Claims,
    WaitForWarm,
    SpreadPopular,
    AdapterAffinity,
    Fairness,
    EngineFeedback,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub policy: Policy,
    pub admission: Admission,
    pub queue_size: usize,
    /// The bodies of all waiting requests together.
    pub queue_bytes: usize,
    pub queue_timeout: f64,
    pub ttft_targets: TtftTargets,
    /// The mean seconds between tokens that requests with a first-token target should keep.
    pub token_gap_target: f64,
    pub without: Vec<Mechanism>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            admission: Admission::default(),
            queue_size: 10_000,
            queue_bytes: 2 << 30,
            queue_timeout: 1800.0,
            ttft_targets: TtftTargets::default(),
            token_gap_target: 0.06,
            without: Vec::new(),
        }
    }
}

impl Config {
    pub(crate) fn uses(&self, mechanism: Mechanism) -> bool {
        !self.without.contains(&mechanism)
    }
}
