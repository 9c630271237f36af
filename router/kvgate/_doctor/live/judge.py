"""What a stage's outcome says about the engine."""

import re
from dataclasses import dataclass

from kvgate._doctor.findings import Cause, Diagnosis, Finding, Stage
from kvgate._doctor.live.requests import LONGEST, Batch, Reply
from kvgate._doctor.live.subjects import Target
from kvgate._doctor.logs.diagnosis import short_pool
from kvgate._doctor.logs.signatures import ABORTS, FAILURES
from kvgate._doctor.setup import printable

_NEARLY_FULL = 0.9
_NAMED = dict.fromkeys(ABORTS, Cause.POOL_FULL) | FAILURES


@dataclass
class Outcome:
    batch: Batch
    replies: list[Reply]
    seconds: float = 0
    timed_out: bool = False
    died: bool = False
    #: None where the engine does not report them.
    preemptions: int | None = None
    peak_usage: float | None = None

    @property
    def failed(self) -> int:
        return sum(bool(reply.error) or reply.finished is None for reply in self.replies)

    @property
    def together(self) -> int:
        """How many had begun when the first one finished. The rest had to wait."""
        first_end = min((reply.finished for reply in self.replies if reply.finished), default=float("inf"))
        return sum(reply.first_token is not None and reply.first_token <= first_end for reply in self.replies)


def judge(outcome: Outcome, target: Target, diagnosis: Diagnosis) -> None:
    """Adds the stage's findings, figures and notes."""
    setup, stage = target.setup, outcome.batch.stage
    longest = target.facts.context
    if stage is Stage.LONG:
        if setup.engine == "sglang" and setup.kv_tokens and setup.context and setup.kv_tokens < setup.context:
            diagnosis.findings.append(short_pool(stage, setup.kv_tokens, setup.context))
        if longest and longest * 15 // 16 > LONGEST:
            diagnosis.notes.append(f"Requests of over {LONGEST:,} tokens were not tried.")
    failure = _failure(outcome, target) if outcome.failed or outcome.died else None
    pressure = None if outcome.died else _pressure(outcome, target)
    # A refusal or a timeout that comes with a full pool is its symptom.
    found = [failure, pressure] if failure and failure.cause is Cause.OTHER else [pressure, failure]
    diagnosis.findings += filter(None, found)
    if not failure:
        diagnosis.figures |= _figures(outcome)
        cap = setup.max_running
        if not pressure and cap and cap < outcome.batch.requests:
            diagnosis.notes.append(f"It runs only {cap} requests at once, by its own setting.")


def _failure(outcome: Outcome, target: Target) -> Finding:
    batch = outcome.batch
    error = next((reply.error for reply in outcome.replies if reply.error), "")
    # Some servers repeat a request's headers in their errors.
    if key := target.http.headers.get("authorization", "").removeprefix("Bearer "):
        error = error.replace(key, "***")
    evidence = printable(error)
    named = next((cause for pattern, cause in _NAMED.items() if re.search(pattern, error)), None)
    count = "the request" if batch.requests == 1 else f"{outcome.failed} of {batch.requests} requests"
    what = "the engine died" if outcome.died else f"{count} failed"
    if named not in (None, Cause.UNPLACED):
        return Finding(
            named, batch.stage, f"{what}.", evidence, died=outcome.died, running=_room(batch, target)
        )
    # Neither engine tells a client why it died. But what it survived and what it did not differ only in size.
    if named or (outcome.died and batch.stage is not Stage.SHORT):
        together = batch.stage is Stage.TOGETHER
        load = f"{batch.requests} requests at once" if together else f"a prompt of {batch.prompt:,} tokens"
        return Finding(
            Cause.BATCH if together else Cause.PREFILL,
            batch.stage,
            f"{what} on {load}. Such a step needs memory outside the KV pool.",
            evidence,
            certain=named is not None,
            died=outcome.died,
            running=max(1, batch.requests // 2) if together else None,
        )
    if outcome.timed_out and not error and not outcome.died:
        what = f"{count} did not finish in time. If the engine is only slow, raise --timeout"
    refused = all(400 <= (reply.status or 0) < 500 for reply in outcome.replies if reply.error) and bool(
        error
    )
    return Finding(Cause.OTHER, batch.stage, f"{what}.", evidence, certain=refused, died=outcome.died)


def _room(batch: Batch, target: Target) -> int | None:
    """How many such requests the pool holds."""
    pool = target.facts.kv_tokens
    return (pool - target.facts.reserved_tokens) // (batch.prompt + batch.output) if pool else None


def _pressure(outcome: Outcome, target: Target) -> Finding | None:
    batch, room = outcome.batch, _room(outcome.batch, target)
    wanted = min(batch.requests, target.setup.max_running or batch.requests)
    waited = wanted > 1 and outcome.together < wanted
    # A hybrid's token count is no exact budget, so the sum alone is not held against an engine that coped.
    too_many = wanted > 1 and room is not None and room < wanted and (waited or outcome.preemptions != 0)
    filled = waited and (outcome.peak_usage or 0) >= _NEARLY_FULL
    if not (outcome.preemptions or too_many or filled):
        return None
    facts = []
    if too_many:
        each = batch.prompt + batch.output
        facts.append(
            f"{wanted} requests of {each:,} tokens need {wanted * each:,}, and the pool holds "
            f"{target.facts.kv_tokens:,}"
        )
    else:
        facts.append("the pool filled up")
    if outcome.preemptions:
        facts.append(f"The engine pushed a running request out {_times(outcome.preemptions)}")
    if waited:
        facts.append(f"{batch.requests - outcome.together} could not start until another had finished")
    running = max(1, room) if room is not None and too_many else None
    return Finding(Cause.POOL_FULL, batch.stage, ". ".join(facts) + ".", running=running)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _figures(outcome: Outcome) -> dict[str, float]:
    batch, replies = outcome.batch, outcome.replies
    figures = {
        "requests": batch.requests,
        "prompt_tokens": batch.prompt,
        "first_token_seconds": round(max((reply.first_token or 0) - reply.sent for reply in replies), 3),
        "seconds": round(outcome.seconds, 3),
        "preemptions": outcome.preemptions,
    }
    if batch.stage is Stage.TOGETHER:
        output = sum(reply.output_tokens or reply.events for reply in replies)
        figures["tokens_per_second"] = round(output / outcome.seconds, 1)
    return {
        f"{batch.stage.name.lower()}_{name}": value for name, value in figures.items() if value is not None
    }
