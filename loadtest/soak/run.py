"""One soak run: sends the load, makes the replicas fail in turn, and watches the gateway's memory."""

import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp

from loadtest.harness.processes import Server
from loadtest.soak import checks
from loadtest.soak.clients import Clients, Script
from loadtest.soak.replica import Replica

#: About one and a half times what the replicas can serve.
REQUESTS_A_SECOND = 70
#: The time from a recovery to the next fault. No request lives long enough to see three replicas fail, after
#: which the gateway would give it up as the possible cause.
UP_SECONDS = 8.0
MAX_DOWN_SECONDS = 3.0
#: Long enough for the gateway to give up on the replica, which takes about 11 s.
FROZEN_SECONDS = 15.0
FAILING_SECONDS = 6.0
#: At the end, the time for the gateway to see the last restart, and for the engines to notice the last
#: cancellations.
SETTLE_SECONDS = 15
SETTLE_POLLS_A_SECOND = 10
#: For each kind of bad verdict.
MAX_EXAMPLES_PRINTED = 10


class Soak:
    """After `run`, its public fields hold what `checks.problems` needs."""

    def __init__(self, server: Server, replicas: list[Replica], seconds: float) -> None:
        self._server = server
        self._replicas = replicas
        self._end = time.monotonic() + seconds
        #: Requests, by their verdict.
        self.counts: Counter[str] = Counter()
        self.faults: list[checks.Fault] = []
        #: For each kind of fault, the longest pause in a stream whose replica it struck.
        self.longest_gap_seconds = dict.fromkeys(checks.FAULT_KINDS, 0.0)
        self.resumes: Counter[str] = Counter()
        #: The gateway's resident bytes, once a second.
        self.memory: list[int] = []
        #: What the gateway still counted as open when the run had settled.
        self.left: dict[str, float] = {}

    async def run(self, short: list[Script], long: list[Script]) -> None:
        clients, gaps = Clients(self._server.url, short, long), random.Random(0)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(clients.close)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._fail_in_turn(clients.usual))
                tasks.create_task(self._watch_memory(clients.usual))
                numbers, due = itertools.count(), time.monotonic()
                while (due := due + gaps.expovariate(REQUESTS_A_SECOND)) < self._end:
                    await asyncio.sleep(due - time.monotonic())
                    tasks.create_task(self._ask(clients, next(numbers)))
            for _ in range(SETTLE_SECONDS * SETTLE_POLLS_A_SECOND):
                self.left = checks.leftovers(await _state(clients.usual), await _metrics(clients.usual))
                if not self.left:
                    break
                await asyncio.sleep(1 / SETTLE_POLLS_A_SECOND)
            self.resumes = checks.resumes(await _metrics(clients.usual))

    async def _ask(self, clients: Clients, number: int) -> None:
        seen = await clients.ask(number)
        verdict = checks.judge(seen, self.faults)
        self.counts[verdict] += 1
        if not seen.slow and (fault := checks.fault_during(seen, self.faults)):
            longest = max(self.longest_gap_seconds[fault.kind], seen.longest_gap_seconds)
            self.longest_gap_seconds[fault.kind] = longest
        if verdict in checks.BAD_VERDICTS and self.counts[verdict] <= MAX_EXAMPLES_PRINTED:
            backend = seen.headers.get("x-kvgate-backend")
            details = f"status {seen.status}, {seen.error}, {backend}, {seen.body[-300:]!r}"
            print(f"{seen.id} {verdict}: {details}", file=sys.stderr)

    async def _fail_in_turn(self, session: aiohttp.ClientSession) -> None:
        draw = random.Random(0)
        for replica, kind in zip(itertools.cycle(self._replicas), itertools.cycle(checks.FAULT_KINDS)):
            if time.monotonic() + UP_SECONDS > self._end:
                return
            await asyncio.sleep(UP_SECONDS)
            for backend in (await _state(session))["backends"]:
                if not backend["healthy"]:
                    raise RuntimeError(
                        f"{backend['name']} is out of service ({backend['problem']}) {UP_SECONDS} s after "
                        f"the end of the last fault, {self.faults[-1:]}"
                    )
            self.faults.append(checks.Fault(replica.url, time.monotonic(), kind))
            if kind == checks.FROZEN:
                with replica.frozen():
                    await asyncio.sleep(FROZEN_SECONDS)
                continue
            replica.kill()
            if kind == checks.FAILING:
                async with replica.failing_fast():
                    await asyncio.sleep(FAILING_SECONDS)
            await asyncio.sleep(draw.uniform(0.0, MAX_DOWN_SECONDS))
            await asyncio.to_thread(replica.start)

    async def _watch_memory(self, session: aiohttp.ClientSession) -> None:
        while time.monotonic() < self._end:
            # Scraped as in production, so that a leak there would show too.
            await _metrics(session)
            self.memory.append(self._server.resident_bytes())
            await asyncio.sleep(1)


async def _state(session: aiohttp.ClientSession) -> Any:
    async with session.get("/admin/backends", raise_for_status=True) as reply:
        return await reply.json()


async def _metrics(session: aiohttp.ClientSession) -> str:
    async with session.get("/metrics", raise_for_status=True) as reply:
        return await reply.text()
