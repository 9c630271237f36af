"""Runs `kvgate serve` under overload while its simulated replicas die in turn, and checks every reply."""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp

from loadtest.harness.gateways import gateway
from loadtest.harness.processes import KVGATE, Server, free_port, started
from loadtest.soak import checks
from loadtest.soak.clients import SLOW_TOKENS, Clients, Script, scripts

ENGINES = ("vllm", "sglang", "vllm", "sglang")
POOL = ("--kv-tokens", "1536")
#: Both of the queue's limits are reached.
GATEWAY_FLAGS = ("--queue-size", "40", "--queue-timeout", "2")
#: About one and a half times what the replicas can serve.
REQUESTS_A_SECOND = 70
#: No request outlives the time between two deaths, so none is given up on as the cause of both.
UP_SECONDS, DOWN_SECONDS = 8.0, (0.0, 3.0)
#: For a restarted replica to be seen, and for the engines to notice the last cancellations.
SETTLE_SECONDS = 15
EXAMPLES = 10


class Replica:
    def __init__(self, engine: str, *flags: str) -> None:
        self._port, self._running = free_port(), contextlib.ExitStack()
        self._command = [*KVGATE, "sim", "--engine", engine, "--port", str(self._port), *flags]
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self) -> None:
        self._running.enter_context(started(lambda _: self._command, port=self._port))

    def kill(self) -> None:
        self._running.close()

    def __enter__(self) -> "Replica":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Soak:
    def __init__(self, server: Server, replicas: list[Replica], seconds: float) -> None:
        self._server, self._replicas, self._end = server, replicas, time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.kills: list[checks.Kill] = []
        self.memory: list[int] = []
        self.left: dict[str, float] = {}

    async def run(self, short: list[Script], long: list[Script]) -> None:
        clients, gaps = Clients(self._server.url, short, long), random.Random(0)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(clients.close)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._kill_in_turn(clients.usual))
                tasks.create_task(self._watch_memory(clients.usual))
                numbers, due = itertools.count(), time.monotonic()
                while (due := due + gaps.expovariate(REQUESTS_A_SECOND)) < self._end:
                    await asyncio.sleep(due - time.monotonic())
                    tasks.create_task(self._ask(clients, next(numbers)))
            for _ in range(10 * SETTLE_SECONDS):
                self.left = checks.leftovers(await _state(clients.usual), await _metrics(clients.usual))
                if not self.left:
                    break
                await asyncio.sleep(0.1)

    async def _ask(self, clients: Clients, number: int) -> None:
        exchange = await clients.ask(number)
        verdict = checks.judge(exchange, self.kills)
        self.counts[verdict] += 1
        if verdict not in checks.WANTED and self.counts[verdict] <= EXAMPLES:
            backend = exchange.headers.get("x-kvgate-backend")
            details = f"status {exchange.status}, {exchange.error}, {backend}, {exchange.body[-300:]!r}"
            print(f"{exchange.id} {verdict}: {details}", file=sys.stderr)

    async def _kill_in_turn(self, session: aiohttp.ClientSession) -> None:
        draw = random.Random(0)
        for replica in itertools.cycle(self._replicas):
            if time.monotonic() + UP_SECONDS > self._end:
                return
            await asyncio.sleep(UP_SECONDS)
            if not all(backend["healthy"] for backend in (await _state(session))["backends"]):
                raise RuntimeError(f"a replica is still out of service {UP_SECONDS} s after the last restart")
            self.kills.append(checks.Kill(replica.url, time.monotonic()))
            replica.kill()
            await asyncio.sleep(draw.uniform(*DOWN_SECONDS))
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


def report(soak: Soak) -> int:
    print(f"{soak.counts.total()} requests to simulated replicas, which were killed {len(soak.kills)} times")
    for verdict in (*checks.WANTED, checks.TWICE, checks.WRONG, checks.FAILED):
        print(f"{soak.counts[verdict]:8}  {verdict}")
    print("The gateway's 429s are its answer to overload. They are counted apart, and not as failures.")
    peak, growth = max(soak.memory, default=0) / 2**20, checks.memory_growth(soak.memory) / 2**20
    print(f"Gateway memory: {peak:.1f} MiB at most, {growth:+.1f} MiB after warm-up")
    print(f"Ledger at the end: {soak.left or 'zero'}")
    found = checks.problems(soak.counts, soak.memory, soak.left)
    print("\n".join(f"FAILED: {problem}" for problem in found) or "Passed")
    return int(bool(found))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtest.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="how long (default: %(default)s)")
    minutes = parser.parse_args().minutes
    if not 0 < minutes <= 7 * 24 * 60:
        parser.error("--minutes must be above 0, and at most a week")
    with Replica("vllm", "--step-ms", "0", "--prefill-us", "0") as instant:
        short = scripts(instant.url, [1 + seed % 60 for seed in range(1000)])
        long = scripts(instant.url, [SLOW_TOKENS] * 20, first_seed=len(short))
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Replica(engine, *POOL)) for engine in ENGINES]
        server = stack.enter_context(gateway("kvgate", [replica.url for replica in replicas], GATEWAY_FLAGS))
        soak = Soak(server, replicas, 60 * minutes)
        asyncio.run(soak.run(short, long))
    return report(soak)


if __name__ == "__main__":
    sys.exit(main())
