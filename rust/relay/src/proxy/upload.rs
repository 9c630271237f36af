//! Reads a request's body, within the limits on its size, on its pace and on all bodies together.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, timeout_at};

use crate::error::Error;
use crate::settings::GatewayConfig;

/// At most this much is allocated ahead of its arrival, whatever length a client announces.
const MAX_PREALLOCATED_BYTES: usize = 1 << 20;
/// An upload that is slower than this on average runs into its deadline.
const MIN_BYTES_PER_SECOND: f64 = 4096.0;
/// All bodies together may take this many times the queue's limit in bytes. The room beyond a full queue lets
/// new requests still be read, so that they can displace waiting ones.
const BODY_MEMORY_PER_QUEUE_BYTE: usize = 2;

/// Counts the bytes of all the request bodies that the gateway holds.
#[derive(Default)]
pub(super) struct BodyMemory {
    total_bytes: Arc<AtomicUsize>,
}

/// One body's part of [`BodyMemory`], which is given back when this is dropped.
pub(super) struct BodyAllocation {
    total_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl BodyAllocation {
    /// Returns the new total of all bodies.
    fn grow(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.total_bytes.fetch_add(bytes, Relaxed) + bytes
    }
}

impl Drop for BodyAllocation {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// `announced_bytes` is the request's `Content-Length`.
pub(super) async fn read(
    body: impl Body<Data = Bytes>,
    announced_bytes: Option<usize>,
    settings: &GatewayConfig,
    memory: &BodyMemory,
) -> Result<(Bytes, BodyAllocation), Error> {
    let max_bytes = settings.max_body_size;
    if announced_bytes.is_some_and(|bytes| bytes > max_bytes) {
        return Err(Error::body_too_large(max_bytes));
    }
    let max_total_bytes = BODY_MEMORY_PER_QUEUE_BYTE * settings.scheduler.queue_bytes.max(max_bytes);
    let mut allocation = BodyAllocation { total_bytes: memory.total_bytes.clone(), bytes: 0 };
    let (mut body, mut whole) = (pin!(body), BytesMut::new());
    let mut deadline = Instant::now() + settings.client_time_limit();
    while let Some(frame) =
        timeout_at(deadline, body.frame()).await.map_err(|_| Error::slow_upload(whole.len()))?
    {
        let Ok(chunk) = frame.map_err(|_| Error::broken_upload())?.into_data() else { continue };
        if allocation.grow(chunk.len()) > max_total_bytes {
            return Err(Error::body_memory_full(max_total_bytes));
        }
        if allocation.bytes > max_bytes {
            return Err(Error::body_too_large(max_bytes));
        }
        if whole.is_empty() {
            whole.reserve(announced_bytes.unwrap_or(0).min(MAX_PREALLOCATED_BYTES));
        }
        // Even a body in one chunk is copied, since the chunk would keep the connection's whole read buffer
        // alive.
        whole.extend_from_slice(&chunk);
        if announced_bytes == Some(whole.len()) {
            break;
        }
        // Each chunk earns time, but a fast start cannot save up for a pause beyond the client timeout.
        let earned = Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND);
        deadline = (deadline + earned).min(Instant::now() + settings.client_time_limit());
    }
    Ok((whole.freeze(), allocation))
}
