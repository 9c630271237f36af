"""What a stage's outcome says about the engine."""

import re

from kvgate._doctor.common_patterns import ALL_PATTERNS
from kvgate._doctor.engines.registry import traits_of
from kvgate._doctor.findings import Cause, Diagnosis, Finding, Stage, cache_smaller_than_context
from kvgate._doctor.live.batches import MAX_REQUEST_TOKENS, Batch, nearly_all_of
from kvgate._doctor.live.outcome import Outcome
from kvgate._doctor.live.subjects import Subject
from kvgate._doctor.printable import printable

#: Requests that wait while the KV usage is this high are taken to be waiting for memory.
_NEARLY_FULL_KV_USAGE = 0.9


def judge(outcome: Outcome, subject: Subject, diagnosis: Diagnosis) -> None:
    """Adds the stage's findings, figures and notes to `diagnosis`."""
    setup, batch = subject.setup, outcome.batch
    if batch.stage is Stage.LONG:
        traits = traits_of(setup.engine)
        if traits.starts_with_cache_below_context and (
            small := cache_smaller_than_context(batch.stage, setup)
        ):
            diagnosis.findings.append(small)
        if nearly_all_of(subject.facts.context or 0) > MAX_REQUEST_TOKENS:
            diagnosis.notes.append(f"Requests of over {MAX_REQUEST_TOKENS:,} tokens were not tried.")
    failure = _failure_finding(outcome, subject) if outcome.failed_requests or outcome.died else None
    pressure = None if outcome.died else _pressure_finding(outcome, subject)
    # The gravest finding goes last. A refusal or a timeout beside a full KV cache is only its symptom.
    is_symptom = failure is not None and failure.cause is Cause.OTHER
    diagnosis.findings += filter(None, [failure, pressure] if is_symptom else [pressure, failure])
    if not failure:
        diagnosis.figures |= _figures(outcome)
        if not pressure and setup.max_running and setup.max_running < batch.requests:
            diagnosis.notes.append(f"It runs only {setup.max_running} requests at once, by its own setting.")


def _failure_finding(outcome: Outcome, subject: Subject) -> Finding:
    batch, died = outcome.batch, outcome.died
    error = _first_error(outcome, subject)
    evidence, named_cause = printable(error), _cause_named_in(error)
    which = (
        "the request" if batch.requests == 1 else f"{outcome.failed_requests} of {batch.requests} requests"
    )
    what = "the engine died" if died else f"{which} failed"
    if named_cause not in (None, Cause.GPU_ALLOCATION):
        fitting = _requests_that_fit(batch, subject)
        return Finding(named_cause, batch.stage, f"{what}.", evidence, died=died, fitting_running=fitting)
    # An engine does not tell a client why it died. But this stage differs only in size from the one that it
    # survived, so a death here is most likely a shortage of memory for activations.
    if named_cause or (died and batch.stage is not Stage.SHORT):
        is_batch = batch.stage is Stage.TOGETHER
        load = (
            f"{batch.requests} requests at once"
            if is_batch
            else f"a prompt of {batch.prompt_tokens:,} tokens"
        )
        return Finding(
            Cause.BATCH if is_batch else Cause.PREFILL,
            batch.stage,
            f"{what} on {load}. Such a step needs memory outside the KV pool.",
            evidence,
            certain=named_cause is not None,
            died=died,
            fitting_running=max(1, batch.requests // 2) if is_batch else None,
        )
    if outcome.timed_out and not error and not died:
        what = f"{which} did not finish in time. If the engine is only slow, raise --timeout"
    # A 4xx is the engine's deliberate answer, so memory is certainly not the cause.
    all_refused = all(400 <= (reply.status or 0) < 500 for reply in outcome.replies if reply.error)
    return Finding(
        Cause.OTHER, batch.stage, f"{what}.", evidence, certain=bool(error) and all_refused, died=died
    )


def _first_error(outcome: Outcome, subject: Subject) -> str:
    error = next((reply.error for reply in outcome.replies if reply.error), "")
    # Some servers repeat a request's headers in their errors.
    key = subject.http.headers.get("authorization", "").removeprefix("Bearer ")
    return error.replace(key, "***") if key else error


def _cause_named_in(error: str) -> Cause | None:
    """An error that is sent to a client may use the same words as the engine's log."""
    named: set[Cause] = set()
    for patterns in ALL_PATTERNS:
        if any(re.search(pattern, error) for pattern in patterns.aborts):
            return Cause.KV_CACHE_FULL
        named |= {cause for pattern, cause in patterns.failures.items() if re.search(pattern, error)}
    return next((cause for cause in Cause if cause in named), None)


def _requests_that_fit(batch: Batch, subject: Subject) -> int | None:
    facts = subject.facts
    return (facts.kv_tokens - facts.reserved_tokens) // batch.request_tokens if facts.kv_tokens else None


def _pressure_finding(outcome: Outcome, subject: Subject) -> Finding | None:
    """A KV cache that was too small for the stage's requests."""
    batch, fitting = outcome.batch, _requests_that_fit(outcome.batch, subject)
    # Waiting for the engine's own limit on running requests is no trouble.
    expected = min(batch.requests, subject.setup.max_running or batch.requests)
    some_waited = expected > 1 and outcome.concurrent_requests < expected
    # A hybrid model's token count is not an exact limit, so arithmetic alone does not convict an engine that
    # ran all the requests together and reports no preemption.
    coped = not some_waited and outcome.preemptions == 0
    too_many = expected > 1 and fitting is not None and fitting < expected and not coped
    filled_up = some_waited and (outcome.peak_kv_usage or 0) >= _NEARLY_FULL_KV_USAGE
    if not (outcome.preemptions or too_many or filled_up):
        return None
    sentences = ["the pool filled up"]
    if too_many:
        sentences = [
            f"{expected} requests of {batch.request_tokens:,} tokens need "
            f"{expected * batch.request_tokens:,}, and the pool holds {subject.facts.kv_tokens:,}"
        ]
    if outcome.preemptions:
        sentences.append(f"The engine pushed a running request out {_times(outcome.preemptions)}")
    if some_waited:
        waited = batch.requests - outcome.concurrent_requests
        sentences.append(f"{waited} could not start until another had finished")
    limit = max(1, fitting) if fitting is not None and too_many else None
    return Finding(Cause.KV_CACHE_FULL, batch.stage, ". ".join(sentences) + ".", fitting_running=limit)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _figures(outcome: Outcome) -> dict[str, float]:
    """The stage's measurements, under the names that profiles keep."""
    batch = outcome.batch
    figures = {
        "requests": batch.requests,
        "prompt_tokens": batch.prompt_tokens,
        "first_token_seconds": round(outcome.slowest_first_token_seconds, 3),
        "seconds": round(outcome.seconds, 3),
        "preemptions": outcome.preemptions,
    }
    if batch.stage is Stage.TOGETHER:
        output_tokens = sum(reply.output_tokens or reply.events for reply in outcome.replies)
        figures["tokens_per_second"] = round(output_tokens / outcome.seconds, 1)
    stage = batch.stage.name.lower()
    return {f"{stage}_{name}": value for name, value in figures.items() if value is not None}
