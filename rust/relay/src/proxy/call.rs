//! Gets a request admitted and sent, and tries elsewhere until the client has had a byte.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::Response;
use kvgate_core::{EngineCount, Fault, Job, Placement, Refusal, ResponseId, Route, Time};

use crate::api::edit;
use crate::api::headers;
use crate::error::Error;
use crate::gateway::{Admitted, Entry, Gateway};
use crate::proxy::attempt::Attempt;
use crate::proxy::overflow::Overflow;
use crate::proxy::prepare::Reply;
use crate::proxy::reply::{Cut, ReplyBody};
use crate::proxy::retry::{Setback, Strikes};
use crate::telemetry::record::Record;
use crate::telemetry::stats::Outcome;
use crate::upstream::client::{Failure, Message, Upstream};

/// Older SGLang wants one token more than the limit that it states, so a fitted request may need a second go.
const FITTINGS: u64 = 2;

impl Gateway {
    pub(crate) async fn infer(
        self: &Arc<Self>,
        record: &mut Record,
        mut job: Job,
        mut message: Message,
    ) -> Result<Reply, Error> {
        let stored = job.request.previous_response.as_ref().map(|id| self.stored_at(ResponseId::named(id)));
        let (mut strikes, mut last_failure, mut fittings) = (Strikes::default(), None, 0);
        let mut suspect: Option<Arc<Upstream>> = None;
        self.retry_budget.earn();
        loop {
            let (reservation, upstream) =
                match (self.admit(record, &mut job, &message).await, last_failure.take()) {
                    (Ok(admitted), _) => admitted,
                    (Err(Refusal::NoBackend), Some(failure)) => return failure,
                    (Err(refusal), _) => return Err(Error::refused(refusal, job.request.model.as_deref())),
                };
            if reservation.wants_count {
                self.sample(&upstream, &message, &job.request);
            }
            let (placement, backend_key) = (reservation.placement, reservation.backend);
            let attempt = Attempt::new(record, upstream.clone(), Some((reservation, &job.request)));
            let (setback, failure) = match self.send(record, attempt, &message).await {
                Ok((429 | 503, reply)) => (Setback::Busy, Ok(reply)),
                // vLLM answers 500 once its engine has died.
                Ok((500 | 502, reply)) => (Setback::Error, Ok(reply)),
                // It listed this model, and every engine has these routes.
                Ok((404, reply))
                    if matches!(job.request.route, Route::Completions | Route::Chat)
                        && !upstream.config.spec.models.is_empty() =>
                {
                    (Setback::Error, Ok(reply))
                }
                // The response that it continues is older than this gateway, and may be on another backend.
                Ok((404, reply)) if matches!(stored, Some(None)) => {
                    job.failed_backends.push(backend_key);
                    last_failure = Some(Ok(reply));
                    continue;
                }
                Ok((400, mut reply)) => {
                    let found =
                        Box::pin(Overflow::find(self, &upstream, &message, &job, &placement, &mut reply))
                            .await;
                    let Some(overflow) = found else { return Ok(reply) };
                    let room = overflow.room();
                    let fits = record.rules.config.fit_max_tokens && room > 0 && fittings < FITTINGS;
                    let fitted = fits.then(|| edit::with_output_limit(&message.body, room)).flatten();
                    message.body = fitted.ok_or_else(|| overflow.error())?;
                    overflow.apply(&mut job, room);
                    fittings += 1;
                    continue;
                }
                Ok((_, mut reply)) => {
                    if let Some(suspect) = suspect.filter(|_| reply.status().is_success()) {
                        self.blame(&suspect.config.spec.name);
                    }
                    describe_room(&mut reply, &job, &placement, fittings > 0);
                    return Ok(reply);
                }
                Err((Some(setback), error)) => (setback, Err(error)),
                Err((None, error)) => return Err(error),
            };
            // No other backend has the stored response.
            if matches!(stored, Some(Some(_))) || !strikes.add(setback) {
                return failure;
            }
            if !self.retry_budget.spend(setback, self.clock.now()) {
                self.stats.retries_denied.fetch_add(1, Relaxed);
                return failure;
            }
            if setback == Setback::Error {
                suspect = Some(upstream);
            }
            job.failed_backends.push(backend_key);
            last_failure = Some(failure);
        }
    }

    async fn admit(&self, record: &mut Record, job: &mut Job, message: &Message) -> Admitted {
        let mut waited = 0.0;
        let admitted = loop {
            match self.enter(job) {
                Entry::Decided(admitted) => break admitted,
                Entry::Waiting(waiting) => {
                    let mut wait = Wait { since: self.clock.now(), record };
                    let admitted = waiting.decision().await;
                    waited = wait.so_far();
                    break admitted;
                }
                Entry::CountFirst { upstream, prompt } => {
                    let tokens = Box::pin(self.count(&upstream, message, &job.request, prompt)).await;
                    job.engine_count = tokens
                        .map_or(EngineCount::Unavailable, |tokens| EngineCount::Exact { prompt, tokens });
                }
            }
        };
        if admitted.is_ok() {
            self.stats.queue_wait[job.priority as usize].observe(waited);
            self.stats.retries.fetch_add((record.attempts > 0).into(), Relaxed);
        }
        admitted
    }

    /// Returns a reply that has begun, with the status that it really has. A failure with no setback is
    /// not worth another try.
    pub(crate) async fn send(
        &self,
        record: &Record,
        mut attempt: Attempt,
        message: &Message,
    ) -> Result<(u16, Reply), (Option<Setback>, Error)> {
        let upstream = attempt.upstream.clone();
        let name = &upstream.config.spec.name;
        let failed = |setback, cause: &dyn ToString| {
            (Some(setback), Error::backend_failed(name, &cause.to_string(), record.attempts))
        };
        let sent = tokio::select! {
            biased;
            sent = upstream.send(message, record.rules.config.connect_timeout) => sent,
            seconds = poll_fn(|cx| attempt.poll_expired(cx)) => return Err((None, Error::backend_timeout(name, seconds))),
        };
        let (mut head, download) = match sent {
            Ok(response) => response.into_parts(),
            Err(Failure::Connect { error, after_sending }) => {
                attempt.unserved(Outcome::Failed);
                self.unreachable(&upstream, error.kind());
                let setback = if after_sending { Setback::Broken } else { Setback::Unreached };
                return Err(failed(setback, &format!("could not connect ({error})")));
            }
            Err(Failure::Broken(error)) => {
                attempt.failed(Fault::Broken);
                return Err(failed(Setback::Broken, &error));
            }
        };
        let (status, body) = ReplyBody::open(&head, download, attempt).await.map_err(|cut| match cut {
            Cut::Silent(seconds) => (None, Error::backend_timeout(name, seconds)),
            cut => failed(Setback::Broken, &cut),
        })?;
        headers::prepare_reply(&mut head.headers, &upstream.name);
        head.version = http::Version::HTTP_11;
        Ok((status, Response::from_parts(head, body)))
    }

    /// Takes a backend out of service until a probe finds it again, unless the trouble is this machine's.
    fn unreachable(&self, upstream: &Upstream, kind: ErrorKind) {
        use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
        let name = &upstream.config.spec.name;
        if matches!(kind, ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut) {
            self.set_healthy(name, false);
        }
        if kind == ConnectionRefused {
            self.restarted(name);
        }
    }
}

/// Adds a wait to the record however it ends, a client's leaving included.
struct Wait<'a> {
    since: Time,
    record: &'a mut Record,
}

impl Wait<'_> {
    fn so_far(&mut self) -> f64 {
        self.record.gateway.clock.now() - self.since
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.record.queued += self.so_far();
    }
}

fn describe_room(reply: &mut Reply, job: &Job, placement: &Placement, fitted: bool) {
    if let Some(context) = placement.context.filter(|_| reply.status().is_success()) {
        let counted = reply.body().usage().prompt_tokens.filter(|_| job.request.prompts.len() == 1);
        let left = context.saturating_sub(counted.map_or(placement.longest_prompt_tokens, u64::from));
        reply.headers_mut().insert(headers::CONTEXT_LEFT, left.into());
    }
    if let Some(tokens) = job.request.max_tokens.filter(|_| fitted) {
        reply.headers_mut().insert(headers::MAX_TOKENS, tokens.into());
    }
}
