//! What became of one request. It lives as long as the request, and is counted and logged when dropped.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use http::uri::PathAndQuery;
use http::{HeaderValue, Method};
use kvgate_core::{Placement, Priority, Time, Usage};
use serde_json::json;

use crate::auth::Tenant;
use crate::error::clip;
use crate::gateway::Gateway;
use crate::settings::Rules;
use crate::telemetry::stats::Outcome;
use crate::upstream::client::Upstream;

/// A reader of the log that falls this many lines behind loses lines, and never slows a request.
const LOG_BACKLOG: usize = 8192;

static LOG: LazyLock<SyncSender<String>> = LazyLock::new(|| {
    let (lines, written) = sync_channel::<String>(LOG_BACKLOG);
    std::thread::spawn(move || {
        written.iter().for_each(|line| _ = std::io::stdout().write_all(line.as_bytes()))
    });
    lines
});

/// How the reply that the client got went.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub outcome: Outcome,
    pub usage: Usage,
    pub first_token_at: Option<Time>,
}

pub(crate) struct Record {
    pub gateway: Arc<Gateway>,
    pub rules: Arc<Rules>,
    pub id: HeaderValue,
    pub method: Method,
    pub path: PathAndQuery,
    pub trace: Option<HeaderValue>,
    pub began: Time,
    pub tenant: Option<Arc<Tenant>>,
    pub class: Priority,
    /// Kept for the log alone.
    pub model: Option<String>,
    pub has_body: bool,
    pub queued: f64,
    pub attempts: u32,
    pub placed: Option<(Arc<Upstream>, Option<Placement>)>,
    pub status: Option<u16>,
    /// The code of the gateway's own error.
    pub error: Option<&'static str>,
    pub ending: Option<Ending>,
}

impl Record {
    pub fn open(gateway: Arc<Gateway>, head: &http::request::Parts) -> Box<Self> {
        gateway.stats.open_requests.fetch_add(1, Relaxed);
        let rules = gateway.rules();
        // Copied, for the same reason as the id.
        let own = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).ok();
        let path = rules.config.access_log.then(|| clip(head.uri.path()).parse().ok()).flatten();
        Box::new(Self {
            id: crate::api::headers::request_id(&head.headers),
            method: head.method.clone(),
            path: path.unwrap_or(PathAndQuery::from_static("/")),
            trace: rules.config.access_log.then(|| own(head.headers.get("traceparent")?)).flatten(),
            began: gateway.clock.now(),
            tenant: None,
            class: Priority::default(),
            model: None,
            has_body: false,
            queued: 0.0,
            attempts: 0,
            placed: None,
            status: None,
            error: None,
            ending: None,
            gateway,
            rules,
        })
    }

    /// A position in `RESULTS`.
    fn result(&self) -> usize {
        match (self.status, self.ending.map(|ending| ending.outcome)) {
            (Some(400..500), _) => 1,
            (Some(500..), _) | (_, Some(Outcome::Failed | Outcome::ClientError)) => 2,
            (Some(_), Some(Outcome::Completed)) => 0,
            _ => 3,
        }
    }

    fn line(&self) -> String {
        let seconds = |seconds: f64| (seconds * 1e4).round() / 1e4;
        let (placement, ending) = (self.placed.as_ref().and_then(|placed| placed.1), self.ending);
        let usage = ending.map(|ending| ending.usage).unwrap_or_default();
        let line = json!({
            "time": SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| seconds(time.as_secs_f64())),
            "request_id": self.id.to_str().ok(),
            "trace_id": self.trace.as_ref().and_then(|trace| trace.to_str().ok()?.get(3..35)),
            "method": clip(self.method.as_str()),
            "path": self.path.path(),
            "model": self.model,
            "tenant": self.tenant.as_ref().map(|tenant| &tenant.name),
            "priority": self.class,
            "status": self.status,
            "result": crate::auth::RESULTS[self.result()],
            "error": self.error,
            "backend": self.placed.as_ref().map(|(upstream, _)| &upstream.config.spec.name),
            "reason": placement.map(|placement| placement.reason),
            "attempts": self.attempts,
            "estimated_tokens": placement.map(|placement| placement.prompt_tokens),
            "matched_tokens": placement.map(|placement| placement.matched_tokens),
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
            "queue_seconds": seconds(self.queued),
            "ttft_seconds": ending.and_then(|ending| Some(seconds(ending.first_token_at? - self.began))),
            "seconds": seconds(self.gateway.clock.now() - self.began),
        });
        format!("{line}\n")
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let stats = &self.gateway.stats;
        if let Some(tenant) = &self.tenant {
            tenant.results[self.result()].fetch_add(1, Relaxed);
        }
        if self.rules.config.access_log && LOG.try_send(self.line()).is_err() {
            stats.log_lines_dropped.fetch_add(1, Relaxed);
        }
        stats.open_requests.fetch_sub(1, Relaxed);
    }
}
