//! The routes that are proxied. An engine's other routes, which can reset or stop it, stay out of reach.

use http::Method;
use kvgate_core::{ResponseId, Route};

#[derive(Clone, Copy)]
pub(crate) enum Endpoint {
    Inference(Route),
    /// Needs a backend of its model, but none of its memory.
    Lookup,
    /// Fetches, cancels or deletes the stored response with this key.
    Stored(ResponseId),
}

impl Endpoint {
    /// `listed` are the operator's own.
    pub fn of(method: &Method, path: &str, listed: &[String]) -> Option<Self> {
        let is_listed = || listed.iter().any(|other| other == path);
        match (method.as_str(), path) {
            ("POST", "/v1/completions") => Some(Self::Inference(Route::Completions)),
            ("POST", "/v1/chat/completions") => Some(Self::Inference(Route::Chat)),
            ("POST", "/v1/responses") => Some(Self::Inference(Route::Responses)),
            ("POST", "/v1/messages") => Some(Self::Inference(Route::Messages)),
            ("POST", "/v1/embeddings") => Some(Self::Inference(Route::Embeddings)),
            ("POST", "/rerank" | "/v1/rerank" | "/v2/rerank") => Some(Self::Inference(Route::Rerank)),
            ("POST", "/generate") => Some(Self::Inference(Route::Generate)),
            ("POST", "/tokenize" | "/v1/messages/count_tokens") => Some(Self::Lookup),
            ("POST", _) if is_listed() => Some(Self::Inference(Route::Other)),
            ("GET", _) if is_listed() => Some(Self::Lookup),
            (method, _) => Self::stored(method, path.strip_prefix("/v1/responses/")?),
        }
    }

    fn stored(method: &str, rest: &str) -> Option<Self> {
        let (id, action) = rest.split_once('/').unwrap_or((rest, ""));
        // Anything more in an id could name another of the engine's routes.
        let plain =
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        let known =
            matches!((method, action), ("GET", "" | "input_items") | ("DELETE", "") | ("POST", "cancel"));
        (plain && known).then(|| Self::Stored(ResponseId::named(id)))
    }
}
