//! The handler of the inference routes: checks a request, reads it, and hands it on.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{Method, Response};
use hyper::body::Body;
use kvgate_core::{Job, ReadError, Refusal, Request, Route, read_request};

use crate::api::edit;
use crate::api::headers;
use crate::api::routes::Endpoint;
use crate::auth as access;
use crate::error::{Error, clip};
use crate::gateway::Gateway;
use crate::proxy::attempt::Attempt;
use crate::proxy::reply::ReplyBody;
use crate::proxy::upload;
use crate::telemetry::record::Record;
use crate::upstream::client::{Message, Upstream};

/// A larger body is read on another thread, so that streams keep their pace.
const READ_INLINE: usize = 512 * 1024;
const LOOKUP_ATTEMPTS: usize = 2;

pub(crate) type Reply = Response<ReplyBody>;

impl Gateway {
    /// Whether a route is this handler's. It answers any other with 404.
    pub(crate) fn handles(&self, method: &Method, path: &str) -> bool {
        Endpoint::of(method, path, &self.rules().config.routes).is_some()
    }

    /// Dropping the future, or the reply's body, withdraws the request wherever it has got to.
    pub async fn handle(self: Arc<Self>, request: http::Request<impl Body<Data = Bytes>>) -> Reply {
        let (head, body) = request.into_parts();
        let mut record = Record::open(self.clone(), &head);
        let mut reply = self.route(&mut record, head, body).await.unwrap_or_else(|error| {
            self.stats.count_refusal(error.code);
            record.error = Some(error.code.into());
            error.into_response().map(ReplyBody::whole)
        });
        record.status = Some(reply.status().as_u16());
        reply.headers_mut().insert(headers::REQUEST_ID, record.id.clone());
        reply.body_mut().record = Some(record);
        reply
    }

    async fn route(
        self: &Arc<Self>,
        record: &mut Record,
        head: Parts,
        body: impl Body<Data = Bytes>,
    ) -> Result<Reply, Error> {
        let (Parts { method, uri, mut headers, extensions, .. }, rules) = (head, record.rules.clone());
        let endpoint = Endpoint::of(&method, uri.path(), &rules.config.routes);
        let endpoint = endpoint.ok_or_else(|| Error::unknown_route(&method, uri.path()))?;
        // Copied, as the headers are.
        let path = uri.into_parts().path_and_query.and_then(|path| path.as_str().parse().ok());
        record.tenant = access::authenticate(&rules, &mut headers)?;
        let caller = access::identify(record.tenant.as_deref(), &headers)?;
        record.class = caller.class;
        if self.is_closed.load(Relaxed) {
            return Err(Error::shutting_down());
        }
        if extensions.get::<crate::server::listener::OverLimit>().is_some() {
            return Err(Error::too_many_connections(rules.config.max_connections));
        }
        let announced = headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        headers::prepare_request(&mut headers);
        let (body, _held) = upload::read(body, announced, &rules.config, &self.body_bytes).await?;
        record.has_body = true;
        let path = path.unwrap_or(PathAndQuery::from_static("/"));
        let mut message = Message { method, path, headers, body };
        match endpoint {
            Endpoint::Inference(route) => {
                let mut request = read_body(route, &message.body).await?;
                // A listed route may take a form, which has no place for a salt.
                if rules.config.isolate_tenants
                    && (route != Route::Other || read_request(route, &message.body).is_ok())
                {
                    message.body = edit::salted(&message.body, caller.tenant)?;
                    request = read_body(route, &message.body).await?;
                }
                if rules.config.access_log {
                    record.model = request.model.as_deref().map(|model| clip(model).to_owned());
                }
                let access::Caller { tenant, share, class, session } = caller;
                let job = Job {
                    tenant,
                    share,
                    priority: class,
                    session,
                    ..Job::new(request, message.body.len(), self.clock.now())
                };
                self.infer(record, job, message).await
            }
            Endpoint::Lookup => {
                let model = match message.method {
                    Method::POST => read_body(Route::Completions, &message.body).await?.model,
                    _ => None,
                };
                let mut upstreams =
                    self.serving(model.as_deref()).map_err(|r| Error::refused(r, model.as_deref()))?;
                let first = message.body.len() % upstreams.len();
                upstreams.rotate_left(first);
                upstreams.truncate(LOOKUP_ATTEMPTS);
                Box::pin(self.ask_each(record, upstreams, message, |status| status == 429 || status >= 500))
                    .await
            }
            Endpoint::StoredResponse(id) => {
                // One that was stored before this gateway started is found by asking around.
                let known = self.stored_at(id).map(|upstream| vec![upstream]);
                let upstreams =
                    known.map_or_else(|| self.serving(None), Ok).map_err(|r| Error::refused(r, None))?;
                Box::pin(self.ask_each(record, upstreams, message, |status| status == 404)).await
            }
        }
    }

    /// Sends a request that does no inference to each backend in turn, until one has the answer.
    async fn ask_each(
        &self,
        record: &mut Record,
        upstreams: Vec<Arc<Upstream>>,
        message: Message,
        go_on: fn(u16) -> bool,
    ) -> Result<Reply, Error> {
        let mut last = Err(Error::refused(Refusal::NoBackend, None));
        for upstream in upstreams {
            let attempt = Attempt::new(record, upstream, None);
            last = match self.send(record, attempt, &message).await {
                Ok((status, reply)) if !go_on(status) => return Ok(reply),
                Ok((_, reply)) => Ok(reply),
                Err((_, error)) => Err(error),
            };
        }
        last
    }
}

async fn read_body(route: Route, body: &Bytes) -> Result<Request, ReadError> {
    let result = if body.len() <= READ_INLINE {
        read_request(route, body)
    } else {
        let body = body.clone();
        let reading = tokio::task::spawn_blocking(move || read_request(route, &body));
        reading.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    };
    // A listed route may take a form or a file, which then counts as a request with no prompt.
    result.or_else(|error| if route == Route::Other { read_request(route, b"{}") } else { Err(error) })
}
