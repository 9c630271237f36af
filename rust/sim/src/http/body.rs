//! Builds HTTP responses.

use std::convert::Infallible;
use std::pin::Pin;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Body;
use hyper::header::{CONTENT_TYPE, HeaderValue};

pub(super) type Response = hyper::Response<Pin<Box<dyn Body<Data = Bytes, Error = Infallible>>>>;

pub(super) const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

pub(super) fn respond(
    content_type: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + 'static,
) -> Response {
    let mut response = Response::new(Box::pin(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    respond(content_type, Full::new(body.into()))
}

pub(super) fn json(body: impl Into<Bytes>) -> Response {
    whole("application/json", body)
}

/// `text` as a JSON string. Replies are written as text, since their readers may rely on the engines' key
/// order.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
