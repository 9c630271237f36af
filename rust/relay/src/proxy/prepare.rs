//! Turns a client's request into what is sent to backends and what is told to the scheduler.

use bytes::Bytes;
use http::Method;
use http::request::Parts;
use http::uri::PathAndQuery;
use kvgate_core::{Job, ReadError, Request, ResponseId, Route, read_request};

use super::upload::BodyAllocation;
use crate::api::routes::Endpoint;
use crate::api::{edit, headers};
use crate::auth::Caller;
use crate::clock::Clock;
use crate::error::Error;
use crate::upstream::Message;

/// A larger body is parsed on another thread, so that the relay's thread keeps streams flowing.
const MAX_INLINE_PARSE_BYTES: usize = 512 * 1024;

/// A request that has been checked and read, with all that an attempt needs.
pub(super) struct PreparedRequest {
    pub message: Message,
    pub work: Work,
    pub _body_allocation: BodyAllocation,
}

/// What decides where a request goes, for each kind of [`Endpoint`].
pub(super) enum Work {
    Inference(Job),
    Lookup { model: Option<String> },
    StoredResponse(ResponseId),
}

/// The message for a request with this head, as yet without its body. It keeps nothing of the connection's
/// read buffer alive.
pub(super) fn message_from_head(mut head: Parts) -> Message {
    headers::prepare_request(&mut head.headers);
    let copied_path = head.uri.path_and_query().and_then(|path| path.as_str().parse().ok());
    let path = copied_path.unwrap_or(PathAndQuery::from_static("/"));
    Message { method: head.method, path, headers: head.headers, body: Bytes::new() }
}

/// Parses the body as far as the endpoint needs. With `isolate_tenants`, also adds the tenant's salt to it.
pub(super) async fn read_work(
    endpoint: Endpoint,
    message: &mut Message,
    caller: Caller,
    isolate_tenants: bool,
    clock: Clock,
) -> Result<Work, Error> {
    match endpoint {
        Endpoint::Inference(route) => {
            let mut request = parse(route, &message.body).await?;
            if isolate_tenants && can_hold_salt(route, &message.body) {
                message.body = edit::salted(&message.body, caller.tenant)?;
                // The salt is part of the prompt's hashes.
                request = parse(route, &message.body).await?;
            }
            let Caller { tenant, share, priority, session } = caller;
            let job = Job::new(request, message.body.len(), clock.now());
            Ok(Work::Inference(Job { tenant, share, priority, session, ..job }))
        }
        Endpoint::Lookup if message.method == Method::POST => {
            // Only the model is needed, which every API names in the same way.
            Ok(Work::Lookup { model: parse(Route::Completions, &message.body).await?.model })
        }
        Endpoint::Lookup => Ok(Work::Lookup { model: None }),
        Endpoint::StoredResponse(id) => Ok(Work::StoredResponse(id)),
    }
}

/// A route that the operator lists may take a form or a file, which has no place for a salt.
fn can_hold_salt(route: Route, body: &[u8]) -> bool {
    route != Route::Other || read_request(route, body).is_ok()
}

async fn parse(route: Route, body: &Bytes) -> Result<Request, ReadError> {
    let parsed = if body.len() <= MAX_INLINE_PARSE_BYTES {
        read_request(route, body)
    } else {
        let body = body.clone();
        let parsing = tokio::task::spawn_blocking(move || read_request(route, &body));
        parsing.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    };
    match parsed {
        // A form or a file on a listed route counts as a request with no prompt.
        Err(_) if route == Route::Other => read_request(route, b"{}"),
        parsed => parsed,
    }
}
