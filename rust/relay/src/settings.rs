//! What the operator has set. A reload replaces all of it; a request keeps the rules that it began under.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use kvgate_core::Config;
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;

use crate::auth::{Tenant, TenantConfig};
use crate::net::tls;

/// Times are in seconds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GatewayConfig {
    pub scheduler: Config,
    pub max_body_size: usize,
    pub max_connections: usize,
    pub connect_timeout: f64,
    pub first_byte_timeout: f64,
    pub stall_timeout: f64,
    pub client_timeout: f64,
    /// With none, no key is asked for.
    pub tenants: Vec<TenantConfig>,
    pub isolate_tenants: bool,
    pub fit_max_tokens: bool,
    /// Further paths to proxy.
    pub routes: Vec<String>,
    pub access_log: bool,
    /// The PEM files of the certificate chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
}

pub(crate) struct Rules {
    pub config: GatewayConfig,
    /// The standard hasher is keyed at random, so the time of a lookup says nothing about a key.
    pub keys: HashMap<Vec<u8>, Arc<Tenant>>,
    pub tls: Option<TlsAcceptor>,
}

impl Rules {
    pub fn new(config: GatewayConfig, before: Option<&Self>) -> Result<Self, String> {
        let mut keys = HashMap::new();
        for tenant in &config.tenants {
            let earlier =
                before.into_iter().flat_map(|rules| rules.keys.values()).find(|t| t.name == tenant.name);
            let shared = Arc::new(Tenant::new(tenant, earlier.map(Arc::as_ref)));
            keys.extend(tenant.keys.iter().map(|key| (key.clone().into_bytes(), shared.clone())));
        }
        let tls = config.tls.as_ref().map(|(chain, key)| tls::acceptor(chain, key)).transpose()?;
        Ok(Self { config, keys, tls })
    }
}
