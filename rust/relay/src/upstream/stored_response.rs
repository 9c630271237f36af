//! Asks engines about a stored response: which of them has it, and what it says. Nothing here is admitted.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, StatusCode};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::client::{BackendClient, Message, SendError};
use super::connection::Download;
use crate::api::responses;

/// For one replica's answer, which comes from its memory.
pub(crate) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_LOOKUPS_PER_SEARCH: usize = 8;
const MAX_ERROR_BYTES: usize = 64 * 1024;

/// A question about one response, which any backend can be asked.
pub(crate) struct ResponseQuery {
    id: String,
    /// The client's key.
    headers: HeaderMap,
}

/// What an engine says when it is asked for a response.
pub(crate) enum Lookup {
    /// The response, which is still to be read.
    Found(Download),
    Absent,
    /// The answer says neither. The engine may lack the route, or refuse the key.
    Unclear,
    NoAnswer(SendError),
}

/// The result of a search of a model's backends.
pub(crate) enum Search {
    /// Every replica has said that it does not have the response.
    Nowhere,
    /// The request should go to none of these. Another backend has the response, or gave no clear answer.
    RuledOut(Vec<Arc<BackendClient>>),
}

impl ResponseQuery {
    pub fn new(id: String, clients_message: &Message) -> Self {
        Self { id, headers: clients_message.key_headers() }
    }

    /// Retrieves the response. The caller limits the time.
    pub async fn fetch(&self, backend: &BackendClient) -> Lookup {
        let Some(path) = responses::path_of(&self.id) else { return Lookup::Unclear };
        let message =
            Message { method: Method::GET, path, headers: self.headers.clone(), body: Bytes::new() };
        ask(backend, &message, |error| responses::says_id_is_unknown(error, &self.id)).await
    }

    /// Looks for the response on each replica of `backends`, a few at a time, until one has it.
    pub async fn search(self, model: Option<&str>, backends: &[Arc<BackendClient>]) -> Search {
        let continuation = Arc::new(Message::json_post(
            PathAndQuery::from_static(responses::CREATE_PATH),
            self.headers.clone(),
            responses::smallest_continuation(model, &self.id),
        ));
        // The ranks of a replica share its store of responses.
        let mut replicas = backends.to_vec();
        replicas.sort_by(|a, b| a.config.url.cmp(&b.config.url));
        replicas.dedup_by(|a, b| a.config.url == b.config.url);

        let (query, deadline) = (Arc::new(self), Instant::now() + SEARCH_TIMEOUT);
        let (mut unasked, mut lookups, mut lacking) = (replicas.iter().cloned(), JoinSet::new(), Vec::new());
        loop {
            for replica in unasked.by_ref().take(CONCURRENT_LOOKUPS_PER_SEARCH - lookups.len()) {
                let (query, continuation) = (query.clone(), continuation.clone());
                lookups.spawn(async move {
                    let is_stored =
                        timeout(LOOKUP_TIMEOUT, query.is_stored_on(&replica, &continuation)).await;
                    (replica, is_stored.ok().flatten())
                });
            }
            let Ok(Some(Ok((replica, is_stored)))) = timeout_at(deadline, lookups.join_next()).await else {
                break;
            };
            match is_stored {
                Some(true) => return rule_out(backends, |url| url != replica.config.url),
                Some(false) => lacking.push(replica.config.url.clone()),
                None => {}
            }
        }
        if lacking.len() == replicas.len() {
            return Search::Nowhere;
        }
        rule_out(backends, |url| lacking.iter().any(|other| other == url))
    }

    /// An engine that cannot retrieve responses is asked to continue this one by a single token. That costs
    /// it nothing unless it has the response, and then the client's request reuses the prefill.
    async fn is_stored_on(&self, backend: &BackendClient, continuation: &Message) -> Option<bool> {
        let lookup = match self.fetch(backend).await {
            Lookup::Unclear => ask(backend, continuation, |_| true).await,
            lookup => lookup,
        };
        match lookup {
            Lookup::Found(_) => Some(true),
            Lookup::Absent => Some(false),
            Lookup::Unclear | Lookup::NoAnswer(_) => None,
        }
    }
}

fn rule_out(backends: &[Arc<BackendClient>], by_url: impl Fn(&str) -> bool) -> Search {
    Search::RuledOut(backends.iter().filter(|backend| by_url(&backend.config.url)).cloned().collect())
}

/// `means_absent` judges the body of a 404.
async fn ask(backend: &BackendClient, message: &Message, means_absent: impl Fn(&[u8]) -> bool) -> Lookup {
    let (head, mut download) = match backend.send(message, LOOKUP_TIMEOUT).await {
        Ok(reply) => reply.into_parts(),
        Err(error) => return Lookup::NoAnswer(error),
    };
    if head.status.is_success() {
        return Lookup::Found(download);
    }
    let Some(error) = download.collect(MAX_ERROR_BYTES).await else { return Lookup::Unclear };
    backend.recycle(download);
    if head.status == StatusCode::NOT_FOUND && means_absent(error.as_ref()) {
        Lookup::Absent
    } else {
        Lookup::Unclear
    }
}
