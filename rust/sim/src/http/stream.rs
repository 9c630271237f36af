//! Streamed replies: server-sent events, each rendered when the client is ready to read it.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};

use super::body::{self, EVENT_STREAM, Response};
use super::generation::{Chunk, Generation, Usage};
use crate::config::EngineKind;

/// One API's way of writing a stream. Each method returns whole events.
pub(super) trait Events {
    /// The events for some new tokens. `usage` is the usage so far.
    fn chunk(&mut self, chunk: &Chunk, usage: Usage) -> String;
    /// The events that close the stream.
    fn end(&mut self, usage: Usage) -> String;
}

struct EventStream {
    generation: Generation,
    events: Box<dyn Events>,
    ended: bool,
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let stream = self.get_mut();
        if stream.ended {
            return Poll::Ready(None);
        }
        let chunk = ready!(stream.generation.poll_chunk(context));
        let usage = stream.generation.usage();
        stream.ended = chunk.is_none();
        let text = match chunk {
            Some(chunk) => stream.events.chunk(&chunk, usage),
            None => stream.events.end(usage),
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}

/// Starts a streamed reply. vLLM sends its headers at once, and SGLang only when it has the first token.
pub(super) async fn respond(
    engine: EngineKind,
    generation: Generation,
    events: impl Events + 'static,
) -> Response {
    if engine == EngineKind::Sglang {
        generation.first_token().await;
    }
    body::respond(EVENT_STREAM, EventStream { generation, events: Box::new(events), ended: false })
}
