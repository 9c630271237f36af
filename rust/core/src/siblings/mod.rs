//! One budget for several gateways.
//!
//! Each gateway leases a part of each backend's budget from a store, which only makes sure that the leases
//! never add up to more than the budget. Through the same store the gateways tell each other what they run,
//! so each places requests as a single gateway would, a moment out of date.
//!
//! These types are what is stored. A change to their meaning needs a new version of the store's keys. A new
//! field or kind of event does not, if it is safe to ignore: older gateways pass over it.

pub(crate) mod lease;
pub(crate) mod mirror;

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::ids::{BackendId, ResponseId, SessionId};

/// What one gateway has on one backend.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub struct GatewayUsage {
    /// What its lease has to cover.
    pub charge: u64,
    /// The memory of its requests beyond their prompts: now, and further at its peak.
    pub private: u64,
    pub growth: u64,
    pub sequences: u32,
    pub context: u64,
    /// The speeds that it has learned, while it has requests there.
    pub speeds: Option<[f64; 5]>,
    /// Its flights with a lower number than this have all ended.
    pub oldest: u64,
    pub want: Option<LeaseRequest>,
}

/// The further lease that a gateway's waiting requests need.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq)]
pub struct LeaseRequest {
    pub tokens: u64,
    /// Wants are met by class, from 0 for the highest, and then by this time in the store's milliseconds.
    pub class: u8,
    pub since: i64,
    /// The whole budget, as that gateway has it. Gateways differ while a new setting is rolled out.
    pub budget: u64,
}

/// By the key of the backend. One that it does not use is left out.
pub type UsageByBackend = BTreeMap<BackendId, GatewayUsage>;

/// Backends, sessions and responses are named by their keys, and prompts by their hashes: never by text.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SiblingEvent {
    Placed {
        backend: BackendId,
        flight: u64,
        prompts: Vec<(Vec<u64>, u32)>,
        prefill: u64,
        /// Seconds that it took of the time for prefill.
        paced: f64,
        session: Option<SessionId>,
    },
    Ended {
        backend: BackendId,
        flight: u64,
        computed: bool,
        output: u64,
    },
    Stored {
        backend: BackendId,
        response: ResponseId,
        tokens: u32,
    },
}

/// What a gateway brings to the store.
#[derive(Debug, Serialize)]
pub struct ExchangeRequest {
    /// For each backend: what it must keep, what it would like, and the whole budget.
    pub asks: BTreeMap<BackendId, (u64, u64, u64)>,
    pub uses: UsageByBackend,
    pub events: Vec<SiblingEvent>,
    /// Seconds until the next exchange is due.
    pub interval: f64,
}

/// What it comes back with.
#[derive(Debug, Deserialize)]
pub struct ExchangeReply {
    /// The store's time, in milliseconds.
    pub time: i64,
    /// The store did not know this gateway. If it has just lost its data, it knows none of the others either.
    pub is_new: bool,
    pub grants: BTreeMap<BackendId, u64>,
    /// The other gateways that are alive, by name.
    pub others: BTreeMap<String, UsageByBackend>,
    pub events: Vec<(String, Vec<ReceivedEvent>)>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum ReceivedEvent {
    Known(SiblingEvent),
    /// From a newer gateway. Failing on it would lose the whole answer, and the lease with it.
    Unknown(IgnoredAny),
}
