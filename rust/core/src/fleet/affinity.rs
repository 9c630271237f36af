//! The backend that a session or a stored response belongs to.

use std::num::NonZeroUsize;

use lru::LruCache;

use crate::ids::{BackendId, ResponseId, SessionId};
use crate::job::StoredResponse;

/// How many sessions are remembered, and how many responses. The least recently used are forgotten first.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();

pub(crate) struct Affinity {
    sessions: LruCache<SessionId, BackendId>,
    responses: LruCache<ResponseId, StoredResponse>,
}

impl Affinity {
    pub fn new() -> Self {
        Self { sessions: LruCache::sparse(MAX_REMEMBERED), responses: LruCache::sparse(MAX_REMEMBERED) }
    }

    /// The backend of the session's latest request.
    pub fn session_backend(&self, session: SessionId) -> Option<BackendId> {
        self.sessions.peek(&session).copied()
    }

    pub fn set_session_backend(&mut self, session: SessionId, backend: BackendId) {
        self.sessions.put(session, backend);
    }

    /// A look-up counts as a use, and keeps the response remembered.
    pub fn stored_response(&mut self, response: ResponseId) -> Option<StoredResponse> {
        self.responses.get(&response).copied()
    }

    pub fn set_stored_response(&mut self, response: ResponseId, stored: StoredResponse) {
        self.responses.put(response, stored);
    }
}
