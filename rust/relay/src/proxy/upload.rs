//! Reads a request's body, within the limits on its size, its pace and all bodies together.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, timeout_at};

use crate::error::Error;
use crate::settings::GatewayConfig;

/// Memory is set aside for at most this much before it has come, whatever length a client announces.
const TRUSTED_LENGTH: usize = 1 << 20;
/// An upload earns a second more for each of these many bytes.
const SLOWEST: f64 = 4096.0;

/// A body's part of the total that the gateway holds.
pub(crate) struct Held<'a> {
    total: &'a AtomicUsize,
    bytes: usize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

pub(crate) async fn read<'a>(
    body: impl Body<Data = Bytes>,
    announced: Option<usize>,
    config: &GatewayConfig,
    total: &'a AtomicUsize,
) -> Result<(Bytes, Held<'a>), Error> {
    let limit = config.max_body_size;
    if announced.is_some_and(|length| length > limit) {
        return Err(Error::body_too_large(limit));
    }
    // Beside a full queue there is room for as much again, so that others can still get in and displace it.
    let most = 2 * config.scheduler.queue_bytes.max(limit);
    let (mut body, mut whole, mut held) = (pin!(body), BytesMut::new(), Held { total, bytes: 0 });
    let patience = Duration::from_secs_f64(config.client_timeout);
    let mut deadline = Instant::now() + patience;
    while let Some(frame) =
        timeout_at(deadline, body.frame()).await.map_err(|_| Error::slow_upload(held.bytes))?
    {
        let Ok(chunk) = frame.map_err(|_| Error::broken_upload())?.into_data() else { continue };
        held.bytes += chunk.len();
        if total.fetch_add(chunk.len(), Relaxed) + chunk.len() > most {
            return Err(Error::body_memory_full(most));
        }
        if held.bytes > limit {
            return Err(Error::body_too_large(limit));
        }
        if whole.is_empty() {
            whole.reserve(announced.unwrap_or(0).min(TRUSTED_LENGTH));
        }
        // Even a body in one piece is copied: the piece would keep the whole of the connection's read buffer.
        whole.extend_from_slice(&chunk);
        if announced == Some(whole.len()) {
            break;
        }
        deadline =
            (deadline + Duration::from_secs_f64(chunk.len() as f64 / SLOWEST)).min(Instant::now() + patience);
    }
    Ok((whole.freeze(), held))
}
