//! Response bodies: whole, or server-sent events rendered as the client reads them.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame};
use hyper::header::{CONTENT_TYPE, HeaderValue};

use super::generation::{Chunk, Generation, Usage};
use crate::EngineKind;

pub(super) type Response = hyper::Response<Either<Full<Bytes>, EventStream>>;

pub(super) const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

/// One API's way of writing a stream. Each method returns whole events.
pub(super) trait Events {
    fn chunk(&mut self, chunk: &Chunk, usage: Usage) -> String;
    fn end(&mut self, usage: Usage) -> String;
}

pub(super) struct EventStream {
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

fn respond(content_type: &'static str, body: Either<Full<Bytes>, EventStream>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    respond(content_type, Either::Left(Full::new(body.into())))
}

pub(super) fn json(body: impl Into<Bytes>) -> Response {
    whole("application/json", body)
}

/// vLLM sends its headers at once. SGLang holds them until it has a token.
pub(super) async fn stream(
    engine: EngineKind,
    generation: Generation,
    events: impl Events + 'static,
) -> Response {
    if engine == EngineKind::Sglang {
        generation.first_token().await;
    }
    respond(EVENT_STREAM, Either::Right(EventStream { generation, events: Box::new(events), ended: false }))
}

/// `text` as a JSON string. Replies are written as text, since their readers may rely on the engines' key order.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
