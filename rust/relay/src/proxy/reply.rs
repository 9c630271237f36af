//! The body of a reply. It owns the request's attempt, so that however it ends, that is settled.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use hyper::body::{Body, Frame};
use kvgate_core::{Fault, Route, Usage};

use crate::api::headers::is_event_stream;
use crate::api::watcher::{Watcher, opening_error};
use crate::proxy::attempt::Attempt;
use crate::telemetry::record::{Ending, Record};
use crate::upstream::client::Download;

/// Chunks that have already arrived are joined into one write, up to about this size.
const BATCH: usize = 32 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum Cut {
    #[error("the reply broke off ({0})")]
    Broken(#[from] hyper::Error),
    #[error("the stream closed before its last event")]
    Unfinished,
    #[error("the backend sent nothing for {0:.0} s")]
    Silent(f64),
}

/// Ends with an error if the backend's reply was cut. The server must then close the connection without
/// finishing the reply, so that the client cannot take it for complete.
pub struct ReplyBody {
    /// Read and not yet handed on.
    pending: Bytes,
    source: Option<Box<Source>>,
    end: Option<Result<(), Cut>>,
    paused_before_cut: bool,
    /// Set once `source` has gone.
    ending: Option<Ending>,
    pub(crate) record: Option<Box<Record>>,
}

struct Source {
    download: Download,
    attempt: Attempt,
    /// A stream that ends only by closing its connection needs its last event to prove that it is whole.
    needs_last_event: bool,
}

impl ReplyBody {
    pub(crate) fn whole(bytes: Bytes) -> Self {
        Self { pending: bytes, source: None, end: None, paused_before_cut: false, ending: None, record: None }
    }

    /// Reads a reply as far as its first event, or its first bytes: until then it can still be retried.
    /// Also returns its status, which for a stream that opens with an error is that error's.
    pub(crate) async fn open(
        head: &Parts,
        download: Download,
        mut attempt: Attempt,
    ) -> Result<(u16, Self), Cut> {
        let is_stream = is_event_stream(&head.headers);
        let framed =
            head.headers.contains_key(CONTENT_LENGTH) || head.headers.contains_key(TRANSFER_ENCODING);
        // Enough to hold a stored response's id.
        let least = if attempt.route == Some(Route::Responses) { 512 } else { 1 };
        attempt.watcher = Watcher::new(is_stream);
        let mut source = Box::new(Source { download, attempt, needs_last_event: is_stream && !framed });
        let (mut pending, mut end) = (Bytes::new(), None);
        loop {
            poll_fn(|cx| source.poll(cx, &mut pending, &mut end)).await;
            let has_event = source.attempt.watcher.events > 0;
            match end {
                // An engine's last words, such as an error event, should still reach the client.
                Some(Err(cut)) if !has_event => {
                    source.blame(&cut);
                    return Err(cut);
                }
                None if !has_event && pending.len() < if is_stream { BATCH } else { least } => {}
                _ => break,
            }
        }
        let status = opening_error(&pending).filter(|_| is_stream).unwrap_or(head.status.as_u16());
        source.attempt.opened(status, &pending);
        let mut body =
            Self { pending, source: Some(source), end, paused_before_cut: false, ending: None, record: None };
        body.settle();
        Ok((status, body))
    }

    /// The start of the body, and all of a short one, without taking it.
    pub(crate) async fn peek(&mut self) -> &[u8] {
        while let Some(source) = self.source.as_mut().filter(|_| self.pending.len() < BATCH) {
            poll_fn(|cx| source.poll(cx, &mut self.pending, &mut self.end)).await;
            self.settle();
        }
        &self.pending
    }

    /// What the reply has said of itself so far.
    pub(crate) fn usage(&self) -> Usage {
        let so_far = self.source.as_ref().map(|source| source.attempt.watcher.usage);
        so_far.or(self.ending.map(|ending| ending.usage)).unwrap_or_default()
    }

    /// Tells the attempt what has come, and lets go of the backend if that was all.
    fn settle(&mut self) {
        let Some(source) = &mut self.source else { return };
        source.attempt.advanced();
        let Some(end) = &self.end else { return };
        match end {
            Ok(()) => source.attempt.finished(),
            Err(cut) => source.blame(cut),
        }
        self.ending = Some(source.attempt.ending());
        if let Some(source) = self.source.take().filter(|_| end.is_ok()) {
            source.attempt.upstream.recycle(source.download);
        }
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        if let Some(record) = &mut self.record {
            record.ending = self.ending.or_else(|| Some(self.source.as_mut()?.attempt.ending()));
        }
    }
}

impl Source {
    /// A silence has been judged already, by the attempt itself.
    fn blame(&mut self, cut: &Cut) {
        if !matches!(cut, Cut::Silent(_)) {
            self.attempt.failed(Fault::Broken);
        }
    }

    /// Adds what has arrived to `pending`. Ready if there was anything, or the reply is over.
    fn poll(&mut self, cx: &mut Context, pending: &mut Bytes, end: &mut Option<Result<(), Cut>>) -> Poll<()> {
        let (mut joined, mut added) = (BytesMut::new(), 0);
        while added < BATCH && end.is_none() {
            match self.download.poll_chunk(cx) {
                Poll::Pending if added == 0 => {
                    *end = Some(Err(Cut::Silent(ready!(self.attempt.poll_expired(cx)))))
                }
                Poll::Pending => break,
                Poll::Ready(None) if self.needs_last_event && !self.attempt.watcher.ended => {
                    *end = Some(Err(Cut::Unfinished));
                }
                Poll::Ready(None) => *end = Some(Ok(())),
                Poll::Ready(Some(Err(error))) => *end = Some(Err(error.into())),
                Poll::Ready(Some(Ok(chunk))) => {
                    self.attempt.watcher.feed(&chunk);
                    added += chunk.len();
                    if pending.is_empty() && joined.is_empty() {
                        *pending = chunk;
                    } else {
                        joined.extend_from_slice(&std::mem::take(pending));
                        joined.extend_from_slice(&chunk);
                    }
                }
            }
        }
        if !joined.is_empty() {
            *pending = joined.freeze();
        }
        Poll::Ready(())
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Cut;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Cut>>> {
        let this = &mut *self;
        if this.pending.is_empty()
            && let Some(source) = &mut this.source
        {
            ready!(source.poll(cx, &mut this.pending, &mut this.end));
            this.settle();
        }
        if this.pending.is_empty() {
            // On an error hyper discards what it has not written yet, and it writes when a body pauses.
            if matches!(this.end, Some(Err(_))) && !std::mem::replace(&mut this.paused_before_cut, true) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(this.end.take().and_then(Result::err).map(Err));
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.pending)))))
    }

    fn is_end_stream(&self) -> bool {
        self.pending.is_empty() && self.source.is_none() && !matches!(self.end, Some(Err(_)))
    }
}
