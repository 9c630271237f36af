//! Asks an engine how many tokens a prompt has.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, header};
use kvgate_core::{Feature, Request, Route};
use serde::Deserialize;
use serde_json::json;

use crate::gateway::Gateway;
use crate::upstream::client::{Message, Upstream};

/// A million tokens take an engine about this long.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// The reply lists every token id.
const REPLY_LIMIT: usize = 64 << 20;

/// Larger prompts are not worth an engine's time just to calibrate.
const SAMPLE_LIMIT: usize = 256 * 1024;

impl Gateway {
    pub(crate) async fn count(
        &self,
        upstream: &Upstream,
        message: &Message,
        request: &Request,
        prompt: usize,
    ) -> Option<u32> {
        let question = question(message, request, prompt).filter(|_| upstream.config.tokenizes)?;
        let asking = async {
            let _turn = self.counts.acquire().await.ok()?;
            ask(upstream, &question).await
        };
        let tokens = tokio::time::timeout(TIME_LIMIT, asking).await.ok()??;
        self.calibrate(request, prompt, tokens);
        Some(tokens)
    }

    /// Has a prompt counted beside its request, to keep the estimate calibrated.
    pub(crate) fn sample(
        self: &Arc<Self>,
        upstream: &Arc<Upstream>,
        message: &Message,
        request: &Arc<Request>,
    ) {
        if message.body.len() <= SAMPLE_LIMIT {
            let (gateway, upstream, message, request) =
                (self.clone(), upstream.clone(), message.clone(), request.clone());
            tokio::spawn(async move { gateway.count(&upstream, &message, &request, 0).await });
        }
    }
}

#[derive(Deserialize)]
struct Counted {
    #[serde(alias = "input_tokens")]
    count: u32,
}

/// The message that asks for the count of one of a request's prompts, if there is a way to ask.
fn question(original: &Message, request: &Request, prompt: usize) -> Option<Message> {
    let prompt = &request.prompts[prompt];
    // Counting an image would have the engine fetch and process it twice.
    if prompt.total(Feature::Media) > 0 {
        return None;
    }
    let (path, body) = match (request.route, &prompt.span) {
        (Route::Chat, _) => ("/tokenize", original.body.clone()),
        (Route::Messages, _) => ("/v1/messages/count_tokens", original.body.clone()),
        (_, Some(span)) => {
            let model = request.model.as_ref().map(|model| format!("\"model\":{},", json!(model)));
            let start = format!("{{{}\"prompt\":", model.unwrap_or_default());
            ("/tokenize", Bytes::from([start.as_bytes(), &original.body[span.clone()], b"}"].concat()))
        }
        (_, None) => return None,
    };
    let mut headers = HeaderMap::new();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if let Some(key) = original.headers.get(header::AUTHORIZATION) {
        headers.insert(header::AUTHORIZATION, key.clone());
    }
    Some(Message { method: Method::POST, path: PathAndQuery::from_static(path), headers, body })
}

async fn ask(upstream: &Upstream, question: &Message) -> Option<u32> {
    let (head, mut download) = upstream.send(question, TIME_LIMIT.as_secs_f64()).await.ok()?.into_parts();
    let body = download.collect(REPLY_LIMIT).await?;
    upstream.recycle(download);
    let counted: Counted = serde_json::from_slice(&body).ok().filter(|_| head.status.is_success())?;
    Some(counted.count)
}
