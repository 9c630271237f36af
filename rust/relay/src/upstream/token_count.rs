//! Asks an engine how many tokens a prompt has, and teaches the scheduler's estimator the answer.

use std::sync::Arc;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method};
use kvgate_core::Job;
use tokio::sync::Semaphore;

use super::client::{BackendClient, Message};
use crate::api::tokenize::{CountQuery, parse_count};
use crate::dispatch::Dispatcher;

/// Over all backends together.
const MAX_CONCURRENT_COUNTS: usize = 16;
/// For a count and the wait for its turn. An engine takes about this long to count a million tokens.
const COUNT_TIMEOUT: Duration = Duration::from_secs(5);
/// The answer lists every token id.
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// A larger request is not worth an engine's time just to calibrate the estimator.
const MAX_CALIBRATION_BODY_BYTES: usize = 256 * 1024;

pub(crate) struct TokenCounter {
    dispatcher: Arc<Dispatcher<Arc<BackendClient>>>,
    turns: Semaphore,
}

impl TokenCounter {
    pub fn new(dispatcher: Arc<Dispatcher<Arc<BackendClient>>>) -> Self {
        Self { dispatcher, turns: Semaphore::new(MAX_CONCURRENT_COUNTS) }
    }

    /// The tokens in one prompt of `job`, which was read from `message`. `None` if the backend cannot
    /// count it, or does not in time.
    pub async fn count(
        &self,
        backend: &BackendClient,
        message: &Message,
        job: &Job,
        prompt_index: usize,
    ) -> Option<u32> {
        if !backend.config.tokenizes {
            return None;
        }
        let query = as_message(CountQuery::new(&job.request, &message.body, prompt_index)?, &message.headers);
        let tokens = tokio::time::timeout(COUNT_TIMEOUT, self.ask(backend, &query)).await.ok()??;
        self.dispatcher.calibrate(Some(job.tenant), &job.request, prompt_index, tokens);
        Some(tokens)
    }

    /// Has a request's first prompt counted while the request itself runs, only to calibrate the estimator.
    pub fn calibrate_in_background(
        self: &Arc<Self>,
        backend: &Arc<BackendClient>,
        message: &Message,
        job: &Job,
    ) {
        if message.body.len() <= MAX_CALIBRATION_BODY_BYTES {
            let (counter, backend, message, job) =
                (self.clone(), backend.clone(), message.clone(), job.clone());
            tokio::spawn(async move { counter.count(&backend, &message, &job, 0).await });
        }
    }

    async fn ask(&self, backend: &BackendClient, query: &Message) -> Option<u32> {
        let _turn = self.turns.acquire().await.ok()?;
        let (head, mut download) = backend.send(query, COUNT_TIMEOUT).await.ok()?.into_parts();
        let body = download.collect(MAX_ANSWER_BYTES).await?;
        backend.recycle(download);
        parse_count(&body).filter(|_| head.status.is_success())
    }
}

/// Of the client's headers only its key goes along, which the engine needs if the gateway has none for it.
fn as_message(query: CountQuery, client_headers: &HeaderMap) -> Message {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if let Some(key) = client_headers.get(AUTHORIZATION) {
        headers.insert(AUTHORIZATION, key.clone());
    }
    Message { method: Method::POST, path: PathAndQuery::from_static(query.path), headers, body: query.body }
}
