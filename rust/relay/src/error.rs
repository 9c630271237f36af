//! The gateway's own errors. Status, code and metric label all come from here.

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use kvgate_core::{ReadError, Refusal};
use serde_json::json;

use crate::reply::ReplyBody;

/// Every value that `Error::code` can have, so that each counter exists before it first counts.
pub(crate) const CODES: [&str; 17] = [
    "invalid_body",
    "invalid_header",
    "body_too_large",
    "unknown_route",
    "model_not_found",
    "context_length_exceeded",
    "queue_full",
    "queue_timeout",
    "ttft_target_missed",
    "no_backend",
    "backend_failed",
    "backend_timeout",
    "gateway_busy",
    "invalid_api_key",
    "slow_upload",
    "too_many_connections",
    "shutting_down",
];

#[derive(Debug)]
pub(crate) struct Error {
    status: StatusCode,
    pub code: &'static str,
    param: Option<&'static str>,
    message: String,
    retry_after: Option<u32>,
}

impl Error {
    fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        debug_assert!(CODES.contains(&code));
        Self { status, code, param: None, message, retry_after: None }
    }

    fn busy(code: &'static str, retry_after: u32, message: String) -> Self {
        Self { retry_after: Some(retry_after), ..Self::new(StatusCode::TOO_MANY_REQUESTS, code, message) }
    }

    fn unavailable(code: &'static str, message: String) -> Self {
        Self { retry_after: Some(1), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message) }
    }

    pub fn too_large(limit: usize) -> Self {
        let message = format!("The request body is over the limit of {limit} bytes (--max-body-size).");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    }

    pub fn broken_upload() -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_body", "The request body broke off.".into())
    }

    pub fn app_failed(cause: &str) -> Self {
        let message = format!("The gateway's control plane gave no reply: {cause}.");
        Self::unavailable("gateway_busy", message)
    }

    pub fn slow_upload(bytes: usize) -> Self {
        let message =
            format!("The request body came too slowly, and stood at {bytes} bytes (--client-timeout).");
        Self::new(StatusCode::REQUEST_TIMEOUT, "slow_upload", message)
    }

    pub fn bodies_full(limit: usize) -> Self {
        let message =
            format!("The gateway holds {limit} bytes of requests already (--queue-bytes). Retry in 1 s.");
        Self::busy("queue_full", 1, message)
    }

    pub fn too_many_connections(limit: usize) -> Self {
        Self::unavailable(
            "too_many_connections",
            format!("The gateway has {limit} connections already (--max-connections)."),
        )
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("shutting_down", "This gateway is shutting down. Send the request again.".into())
    }

    pub fn invalid_key(given: bool) -> Self {
        let message =
            if given { "The API key is not valid." } else { "Send an API key: `Authorization: Bearer KEY`." };
        Self::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message.into())
    }

    pub fn cannot_salt() -> Self {
        let message =
            "The request body must be strict JSON, with no NaN or Infinity, to get its tenant's cache salt.";
        Self::new(StatusCode::BAD_REQUEST, "invalid_body", message.into())
    }

    pub fn overflow(prompt: u32, output: u32, context: u64, room: u64) -> Self {
        let message = format!(
            "The prompt has {prompt} tokens and max_tokens is {output}, together {}, but the maximum context \
             length is {context} tokens. Set max_tokens to {room} or less, or shorten the prompt.",
            u64::from(prompt) + u64::from(output)
        );
        Self {
            param: Some("max_tokens"),
            ..Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
        }
    }

    pub fn backend_timeout(backend: &str, seconds: f64) -> Self {
        let message =
            format!("The backend {backend} sent nothing for {seconds:.0} s (--first-byte-timeout).");
        Self::new(StatusCode::GATEWAY_TIMEOUT, "backend_timeout", message)
    }

    pub fn invalid_header(message: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_header", message.to_owned())
    }

    pub fn unknown_route(method: &http::Method, path: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "unknown_route",
            format!("There is no route {method} {}.", clip(path)),
        )
    }

    pub fn backend_failed(backend: &str, cause: &str, attempts: u32) -> Self {
        let message = format!("The backend {backend} gave no reply: {cause}. Backends tried: {attempts}.");
        Self::new(StatusCode::BAD_GATEWAY, "backend_failed", message)
    }

    pub fn refused(refusal: Refusal, model: Option<&str>) -> Self {
        let model = model.map(|model| format!("the model `{}`", clip(model)));
        let model = model.as_deref().unwrap_or("this request");
        match refusal {
            Refusal::UnknownModel { served } => {
                let more = if served.len() > 20 { ", and others in /v1/models" } else { "" };
                let served = served[..served.len().min(20)].join(", ");
                let message = format!("No backend serves {model}. Models served: {served}{more}.");
                Self { param: Some("model"), ..Self::new(StatusCode::NOT_FOUND, "model_not_found", message) }
            }
            Refusal::NoBackend => {
                let message = format!("No healthy backend can serve {model}. /admin/backends says why.");
                Self::unavailable("no_backend", message)
            }
            Refusal::TooLong { tokens, limit, by_kv_cache } => {
                // Clients look for "maximum context length" to know when to shorten a conversation.
                let cause = if by_kv_cache { ", the largest KV cache of any backend" } else { "" };
                let message = format!(
                    "The prompt has {tokens} tokens, but the maximum context length for {model} allows a \
                     prompt of {limit} tokens{cause}. Shorten it."
                );
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
            }
            Refusal::QueueFull { waiting, bytes, retry_after } => {
                let message = format!(
                    "The backends are full, and so is the queue: {waiting} requests of {bytes} bytes in all \
                     are waiting (--queue-size, --queue-bytes). Retry in {retry_after} s."
                );
                Self::busy("queue_full", retry_after, message)
            }
            Refusal::QueueTimeout { waited, retry_after } => {
                let message = format!(
                    "No backend had room for this request in {waited:.1} s (--queue-timeout). \
                     Retry in {retry_after} s."
                );
                Self::busy("queue_timeout", retry_after, message)
            }
            Refusal::WouldBeLate { target, retry_after } => {
                let message = format!(
                    "The backends are too busy to start this request within {target} s (--ttft-target). \
                     Retry in {retry_after} s."
                );
                Self::busy("ttft_target_missed", retry_after, message)
            }
        }
    }

    pub fn into_response(self) -> Response<ReplyBody> {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let error = json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        let body = json!({"error": error}).to_string();
        let length = body.len();
        let mut response = Response::new(ReplyBody::whole(body.into()));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, length.into());
        if let Some(seconds) = self.retry_after {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // The client should try another gateway, not this connection again.
        if self.code == "shutting_down" {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_body", error.to_string())
    }
}

/// A client's own words, cut to a length that is safe to repeat.
pub(crate) fn clip(text: &str) -> &str {
    text.char_indices().nth(200).map_or(text, |(end, _)| &text[..end])
}
