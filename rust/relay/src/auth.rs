//! Who sent a request, and how urgent it is.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use kvgate_core::{Priority, SessionId, TenantId};
use serde::Deserialize;

use crate::api::headers::{API_KEY, PRIORITY, SESSION_ID, SMG_ROUTING_KEY, TENANT};
use crate::error::Error;
use crate::settings::Rules;

/// How a tenant's request ended.
pub(crate) const RESULTS: [&str; 4] = ["completed", "refused", "failed", "cancelled"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantConfig {
    pub name: String,
    pub keys: Vec<String>,
    /// The highest class that its requests can have.
    pub priority: Priority,
    pub share: f64,
    /// It stands for all clients, so their headers say who they are and how urgent.
    pub delegates: bool,
}

pub(crate) struct Tenant {
    pub name: String,
    priority: Priority,
    share: f64,
    delegates: bool,
    pub results: Arc<[AtomicU64; RESULTS.len()]>,
}

impl Tenant {
    pub fn new(config: &TenantConfig, earlier: Option<&Self>) -> Self {
        let TenantConfig { priority, share, delegates, .. } = *config;
        let results = earlier.map(|earlier| earlier.results.clone()).unwrap_or_default();
        Self { name: config.name.clone(), priority, share, delegates, results }
    }
}

pub(crate) struct Caller {
    pub tenant: TenantId,
    pub share: f64,
    pub class: Priority,
    pub session: Option<SessionId>,
}

/// Checks the request's key, if the gateway has any, and takes it out of the headers.
pub(crate) fn authenticate(rules: &Rules, headers: &mut HeaderMap) -> Result<Option<Arc<Tenant>>, Error> {
    if rules.keys.is_empty() {
        return Ok(None);
    }
    let (authorization, api_key) = (headers.remove(AUTHORIZATION), headers.remove(API_KEY));
    let bearer = authorization.as_ref().and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
    });
    let given = [bearer, api_key.as_ref().map(|value| value.as_bytes())];
    let tenant = given.into_iter().flatten().find_map(|key| rules.keys.get(key.trim_ascii()));
    tenant.cloned().map(Some).ok_or_else(if given == [None, None] {
        Error::missing_key
    } else {
        Error::invalid_key
    })
}

/// A client's headers can lower its priority, but never outrank its key.
pub(crate) fn identify(tenant: Option<&Tenant>, headers: &HeaderMap) -> Result<Caller, Error> {
    let name = |header| headers.get(header).filter(|value| !value.is_empty()).map(|value| value.as_bytes());
    let asked = match headers.get(PRIORITY).map(|value| value.as_bytes().to_ascii_lowercase()).as_deref() {
        Some(b"high") => Some(Priority::High),
        Some(b"normal") => Some(Priority::Normal),
        Some(b"low") => Some(Priority::Low),
        Some(_) => return Err(Error::invalid_priority()),
        None => None,
    };
    let (id, share, class) = match tenant.filter(|tenant| !tenant.delegates) {
        Some(tenant) => (
            TenantId::named(tenant.name.as_bytes()),
            tenant.share,
            asked.unwrap_or(Priority::High).max(tenant.priority),
        ),
        None => (name(TENANT).map_or(TenantId::ANONYMOUS, TenantId::named), 1.0, asked.unwrap_or_default()),
    };
    let session =
        [SESSION_ID, SMG_ROUTING_KEY].into_iter().find_map(name).map(|session| SessionId::named(id, session));
    Ok(Caller { tenant: id, share, class, session })
}
