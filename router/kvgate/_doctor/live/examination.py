"""Sends the stages to one subject, and watches what they do to it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvgate._doctor.engines.registry import traits_of
from kvgate._doctor.findings import MIN_USEFUL_HIT_RATE, Diagnosis, Stage
from kvgate._doctor.live.batches import Batch, make_prompt
from kvgate._doctor.live.judgement import judge
from kvgate._doctor.live.outcome import Outcome
from kvgate._doctor.live.requests import Reply, send_request
from kvgate._doctor.live.subjects import Subject
from kvgate._doctor.live.survey import KEY_STATUSES, key_error

_KV_USAGE_POLL_SECONDS = 0.25
#: SGLang's HTTP server outlives its scheduler by a moment, so a death may show only after this long.
_DEATH_DELAY_SECONDS = 1.0
#: The statuses that a dying engine's replies have. `None` is a connection that broke before any status.
_STATUSES_WHILE_DYING = (None, 200, 500, 502)
#: Doctor's own prompts never hit the prefix cache. This is more than several of its runs send to a small KV
#: cache, so a replica that has seen as many prompt tokens has had real traffic.
_REAL_TRAFFIC_TOKENS = 100_000


@dataclass
class Examination:
    """One subject's stages, in order. A stage in which a request fails is the last."""

    subject: Subject
    batches: list[Batch]
    stage_timeout_seconds: float
    on_stage_start: Callable[[Batch], None]
    on_stage_end: Callable[[Outcome], None]
    #: The first stage finds these two out.
    _tokens_per_word: float = 1
    _accepts_min_tokens: bool = True

    async def run(self) -> Diagnosis:
        subject = self.subject
        diagnosis = Diagnosis(subject.url, subject.setup, notes=list(subject.notes))
        await self._note_earlier_traffic(diagnosis)
        for batch in self.batches:
            self.on_stage_start(batch)
            outcome = await self._run_stage(batch)
            if batch.stage is Stage.SHORT:
                outcome = await self._learn_from_first_stage(outcome, diagnosis)
            self.on_stage_end(outcome)
            judge(outcome, subject, diagnosis)
            if outcome.failed_requests or outcome.died:
                break
        return diagnosis

    async def _note_earlier_traffic(self, diagnosis: Diagnosis) -> None:
        load = await self.subject.read_load()
        if load.running or load.waiting:
            diagnosis.notes.append("It was serving other requests too, which shared the pool and the time.")
        if load.preemptions:
            diagnosis.notes.append(f"It had preempted {load.preemptions:,} requests before doctor began.")
        prompt_tokens = load.prompt_tokens or 0
        if load.cached_tokens is not None and prompt_tokens >= _REAL_TRAFFIC_TOKENS:
            diagnosis.prefix_cache_unused = load.cached_tokens < MIN_USEFUL_HIT_RATE * prompt_tokens

    async def _learn_from_first_stage(self, outcome: Outcome, diagnosis: Diagnosis) -> Outcome:
        """Gives the outcome to judge, which is a new one if the stage had to be repeated."""
        (reply,) = outcome.replies
        if reply.status in KEY_STATUSES:
            raise key_error(self.subject.url, reply.status, "authorization" in self.subject.http.headers)
        # Some vLLM releases refuse `min_tokens` together with speculative decoding.
        if "min_tokens" in (reply.error or ""):
            self._accepts_min_tokens = False
            diagnosis.notes.append("It refuses min_tokens, so replies may have been shorter than planned.")
            outcome = await self._run_stage(outcome.batch)
            (reply,) = outcome.replies
        if reply.prompt_tokens:
            self._tokens_per_word = max(1, reply.prompt_tokens / outcome.batch.prompt_tokens)
        return outcome

    def _request_body(self, batch: Batch) -> dict[str, Any]:
        prompt = make_prompt(int(batch.prompt_tokens / self._tokens_per_word))
        body: dict[str, Any] = {
            "model": self.subject.model,
            "prompt": prompt,
            "max_tokens": batch.output_tokens,
        }
        # `min_tokens` is the better way to force the length. With `ignore_eos`, SGLang reserves memory for
        # each reply in full, which real traffic does not make it do.
        if traits_of(self.subject.setup.engine).needs_ignore_eos:
            body["ignore_eos"] = True
        elif self._accepts_min_tokens:
            body["min_tokens"] = batch.output_tokens
        return body

    async def _run_stage(self, batch: Batch) -> Outcome:
        subject = self.subject
        before = await subject.read_load()
        outcome = await self._send(batch)
        if batch.stage is not Stage.SHORT:
            await asyncio.sleep(subject.counter_lag_seconds)
        outcome.died = await subject.has_died()
        may_be_dying = any(reply.error and reply.status in _STATUSES_WHILE_DYING for reply in outcome.replies)
        if may_be_dying and not outcome.died:
            await asyncio.sleep(_DEATH_DELAY_SECONDS)
            outcome.died = await subject.has_died()
        # The counter is read only now, since vLLM counts a preemption when its request resumes.
        after = await subject.read_load()
        if before.preemptions is not None and after.preemptions is not None:
            outcome.preemptions = max(0, after.preemptions - before.preemptions)
        return outcome

    async def _send(self, batch: Batch) -> Outcome:
        outcome = Outcome(batch, [Reply() for _ in range(batch.requests)])
        polling = asyncio.create_task(self._track_peak_kv_usage(outcome))
        started = time.monotonic()
        try:
            async with asyncio.timeout(self.stage_timeout_seconds), asyncio.TaskGroup() as group:
                for reply in outcome.replies:
                    group.create_task(send_request(self.subject.http, self._request_body(batch), reply))
        except TimeoutError:
            outcome.timed_out = True
        finally:
            polling.cancel()
        outcome.seconds = time.monotonic() - started
        return outcome

    async def _track_peak_kv_usage(self, outcome: Outcome) -> None:
        while True:
            await asyncio.sleep(_KV_USAGE_POLL_SECONDS)
            usage = (await self.subject.read_load()).kv_usage
            if usage is not None:
                outcome.peak_kv_usage = max(outcome.peak_kv_usage or 0, usage)
