//! Which headers pass through, and which the gateway reads or adds.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use http::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub(crate) const BACKEND: HeaderName = HeaderName::from_static("x-kvgate-backend");
pub(crate) const RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");
pub(crate) const TENANT: HeaderName = HeaderName::from_static("x-kvgate-tenant");
pub(crate) const PRIORITY: HeaderName = HeaderName::from_static("x-kvgate-priority");
/// The names that vllm-router and SMG use.
pub(crate) const SESSIONS: [HeaderName; 2] =
    [HeaderName::from_static("x-session-id"), HeaderName::from_static("x-smg-routing-key")];
pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub(crate) const CONTEXT_LEFT: HeaderName = HeaderName::from_static("x-kvgate-context-left");
pub(crate) const MAX_TOKENS: HeaderName = HeaderName::from_static("x-kvgate-max-tokens");
const BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

/// The client's own id if it is fit to repeat, or else a new one.
pub(crate) fn request_id(headers: &HeaderMap) -> HeaderValue {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let given = headers.get(REQUEST_ID).filter(|id| (1..=200).contains(&id.len()) && id.to_str().is_ok());
    // Copied, since the original would keep the connection's read buffer for as long as the reply lasts.
    given.and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok()).unwrap_or_else(|| {
        let id = format!("req_{:016x}{:08x}", *PROCESS, NEXT.fetch_add(1, Ordering::Relaxed));
        HeaderValue::try_from(id).expect("hex digits are a valid header")
    })
}

/// Leaves what a backend should see. Without `accept-encoding` a reply is plain, and so can be watched.
pub(crate) fn prepare_request(headers: &mut HeaderMap) {
    remove(headers, |name| {
        matches!(name, "host" | "content-length" | "accept-encoding" | "expect")
            || name.starts_with("x-kvgate-")
    });
    // Copied, since any one of them would keep the connection's read buffer for as long as the request waits.
    for value in headers.values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
}

pub(crate) fn prepare_reply(headers: &mut HeaderMap, backend: &HeaderValue) {
    // The server in front adds its own date and name.
    remove(headers, |name| matches!(name, "date" | "server"));
    headers.insert(BACKEND, backend.clone());
    if is_event_stream(headers) {
        headers.insert(BUFFERING, HeaderValue::from_static("no"));
        headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache"));
    }
}

pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

/// Removes the headers that belong to one connection, and those that `also` picks.
fn remove(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let listed = headers.get(CONNECTION).and_then(|value| value.to_str().ok()).unwrap_or("");
    let unwanted = |name: &str| {
        matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
            || name.starts_with("proxy-")
            || listed.split(',').any(|other| other.trim().eq_ignore_ascii_case(name))
            || also(name)
    };
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}
