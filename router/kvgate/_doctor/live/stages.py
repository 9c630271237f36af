"""Sends the stages to one target, and watches it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvgate._doctor.findings import Diagnosis, Stage
from kvgate._doctor.live import requests as load
from kvgate._doctor.live.discovery import refusal
from kvgate._doctor.live.judge import Outcome, judge
from kvgate._doctor.live.requests import Batch, Reply
from kvgate._doctor.live.subjects import Target

_POLL_SECONDS = 0.25
#: SGLang's server outlives its scheduler by a moment.
_DYING_SECONDS = 1.0
#: More than several runs of doctor send to a small pool, since its own prompts never hit the cache.
_REAL_TRAFFIC_TOKENS = 100_000


@dataclass
class Examination:
    target: Target
    batches: list[Batch]
    timeout: float
    #: Told of each stage as it starts, and then with its outcome.
    progress: Callable[[Batch, Outcome | None], None]
    _tokens_per_word: float = 1
    _forces_length: bool = True

    async def run(self) -> Diagnosis:
        target = self.target
        diagnosis = Diagnosis(target.name, target.setup, notes=list(target.notes))
        before = await target.load()
        if before.running or before.waiting:
            diagnosis.notes.append("It was serving other requests too, which shared the pool and the time.")
        if before.preemptions:
            diagnosis.notes.append(f"It had preempted {before.preemptions:,} requests before doctor began.")
        if before.cached_tokens is not None and (before.prompt_tokens or 0) >= _REAL_TRAFFIC_TOKENS:
            diagnosis.cache_unused = before.cached_tokens < 0.01 * (before.prompt_tokens or 0)
        for batch in self.batches:
            self.progress(batch, None)
            outcome = await self._stage(batch)
            if batch.stage is Stage.SHORT:
                outcome = await self._calibrate(outcome, diagnosis)
            self.progress(batch, outcome)
            judge(outcome, target, diagnosis)
            if outcome.failed or outcome.died:
                break
        return diagnosis

    async def _calibrate(self, outcome: Outcome, diagnosis: Diagnosis) -> Outcome:
        status = outcome.replies[0].status
        if status in (401, 403):
            raise refusal(self.target.name, status, "authorization" in self.target.http.headers)
        if "min_tokens" in (outcome.replies[0].error or ""):
            # Some vLLM releases refuse it beside speculative decoding.
            self._forces_length = False
            diagnosis.notes.append("It refuses min_tokens, so replies may have been shorter than planned.")
            outcome = await self._stage(outcome.batch)
        if counted := outcome.replies[0].prompt_tokens:
            self._tokens_per_word = max(1, counted / outcome.batch.prompt)
        return outcome

    def _body(self, batch: Batch) -> dict[str, Any]:
        text = load.prompt(int(batch.prompt / self._tokens_per_word))
        body: dict[str, Any] = {"model": self.target.model, "prompt": text, "max_tokens": batch.output}
        if self.target.setup.engine == "llama-server":
            return body | {"ignore_eos": True}
        # With `ignore_eos` SGLang reserves each reply in full, which real traffic does not make it do.
        return body | {"min_tokens": batch.output} if self._forces_length else body

    async def _stage(self, batch: Batch) -> Outcome:
        target = self.target
        before = await target.load()
        outcome = Outcome(batch, [Reply() for _ in range(batch.requests)])
        watch = asyncio.create_task(self._watch(outcome))
        started = time.monotonic()
        try:
            async with asyncio.timeout(self.timeout), asyncio.TaskGroup() as group:
                for reply in outcome.replies:
                    group.create_task(load.send(target.http, self._body(batch), reply))
        except TimeoutError:
            outcome.timed_out = True
        finally:
            watch.cancel()
        outcome.seconds = time.monotonic() - started
        if batch.stage is not Stage.SHORT:
            await asyncio.sleep(target.lag)
        outcome.died = await target.has_died()
        if not outcome.died and any(r.error and r.status in (None, 200, 500, 502) for r in outcome.replies):
            await asyncio.sleep(_DYING_SECONDS)
            outcome.died = await target.has_died()
        # Read only now: vLLM counts a preemption when its request resumes.
        after = await target.load()
        if before.preemptions is not None and after.preemptions is not None:
            return replace(outcome, preemptions=max(0, after.preemptions - before.preemptions))
        return outcome

    async def _watch(self, outcome: Outcome) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (usage := (await self.target.load()).kv_usage) is not None:
                outcome.peak_usage = max(outcome.peak_usage or 0, usage)
