"""Counts first tokens on time through kvgate and sglang-router, on two real vLLM replicas on the CPU.

Each run has a new gateway, so kvgate starts with nothing learned. A shared machine's speed drifts, so
capacity is measured again before each pair of runs, and the gateways take turns at going first.
"""

import argparse
import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import httpx

from loadtest.harness.gateways import gateway
from loadtest.harness.real_engines import MODEL, real_engine
from loadtest.harness.replies import Reply
from loadtest.harness.tables import Row, table
from loadtest.scenario.prose import prose

TTFT_TARGET_SECONDS = 4
GATEWAYS = {"kvgate": ["--ttft-target", str(TTFT_TARGET_SECONDS)], "sglang-router": []}
#: Multiples of the replicas' capacity.
LOADS = [1.1, 1.5]
PROMPT_TOKENS = range(50, 400)
OUTPUT_TOKENS = 8
KV_CACHE_BLOCKS = 160
#: Enough for full batches, and few enough to fit in the KV cache.
CAPACITY_CLIENTS_PER_REPLICA = 16
CAPACITY_SECONDS = 15
#: A run is void if its load generator sent any request later than this.
MAX_LATENESS_SECONDS = 0.25


@dataclass
class Result:
    """`first_token_seconds` is None for a request that was refused."""

    first_token_seconds: float | None
    lateness_seconds: float


def new_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=600, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


async def complete(client: httpx.AsyncClient, url: str, text: str) -> float | None:
    """Streams one reply to its end, and returns when its first token came, by `time.perf_counter`."""
    body = {
        "model": MODEL,
        # The gateways get the same texts, so each needs a start that no cache has seen.
        "prompt": f"{uuid.uuid4().hex[:6]} {text}",
        "max_tokens": OUTPUT_TOKENS,
        "ignore_eos": True,
        "stream": True,
    }
    async with client.stream("POST", f"{url}/v1/completions", json=body) as response:
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            return None
        response.raise_for_status()
        reply = Reply()
        async for line in response.aiter_lines():
            reply.add_line(line.encode())
        return reply.arrivals[0]


async def measure_capacity(urls: Sequence[str]) -> float:
    """Requests a second, from clients in a closed loop straight to each replica."""
    random = Random(0)

    async def run_client(client: httpx.AsyncClient, url: str, until: float) -> int:
        completed = 0
        while time.perf_counter() < until:
            await complete(client, url, prose(random, random.choice(PROMPT_TOKENS)))
            completed += 1
        return completed

    async def of_replica(client: httpx.AsyncClient, url: str) -> float:
        start = time.perf_counter()
        clients = (
            run_client(client, url, start + CAPACITY_SECONDS) for _ in range(CAPACITY_CLIENTS_PER_REPLICA)
        )
        return sum(await asyncio.gather(*clients)) / (time.perf_counter() - start)

    async with new_client() as client:
        return sum(await asyncio.gather(*(of_replica(client, url) for url in urls)))


async def play(url: str, rate: float, seconds: float, seed: int) -> list[Result]:
    """An open loop: exactly `rate` x `seconds` requests, at times drawn evenly over the run."""
    random = Random(seed)
    start = time.perf_counter()

    async def send(client: httpx.AsyncClient, due: float, text: str) -> Result:
        await asyncio.sleep(due - time.perf_counter())
        lateness = time.perf_counter() - due
        first_token_at = await complete(client, url, text)
        return Result(None if first_token_at is None else first_token_at - due, lateness)

    requests = [
        (start + random.uniform(0, seconds), prose(random, random.choice(PROMPT_TOKENS)))
        for _ in range(round(rate * seconds))
    ]
    async with new_client() as client:
        return await asyncio.gather(*(send(client, due, text) for due, text in requests))


def describe(results: Sequence[Result]) -> str:
    if max(result.lateness_seconds for result in results) > MAX_LATENESS_SECONDS:
        return "void: the load generator fell behind"
    served = [result.first_token_seconds for result in results if result.first_token_seconds is not None]
    on_time = sum(seconds <= TTFT_TARGET_SECONDS for seconds in served)
    return f"{on_time} of {len(results)} ({len(served) - on_time} late, {len(results) - len(served)} refused)"


@contextlib.contextmanager
def two_replicas(logs: Path, in_float32: bool) -> Iterator[list[str]]:
    """Each on a core of its own."""
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(
                real_engine("vllm", logs / f"vllm-{core}.log", KV_CACHE_BLOCKS, [core], in_float32)
            )
            for core in sorted(os.sched_getaffinity(0))[:2]
        ]
        for engine in engines:
            engine.wait_until_up()
        yield [engine.url for engine in engines]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench.real_on_time", description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="of each run (default: 45)")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2], help="one run for each (default: 1 2)"
    )
    parser.add_argument(
        "--bfloat16",
        action="store_true",
        help="use bfloat16 if the CPU has it. It is faster than float32, and its speed varies more",
    )
    parser.add_argument("--out", type=Path, default=Path("results/real-on-time"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = []
    with two_replicas(args.out, in_float32=not args.bfloat16) as urls:
        # An engine is slow on its first requests, so this only warms it up.
        asyncio.run(measure_capacity(urls))
        for turn, seed in enumerate(args.seeds):
            for load in LOADS:
                rate = load * asyncio.run(measure_capacity(urls))
                row = {"Load, seed": f"{load}x ({rate:.2f}/s), {seed}"} | dict.fromkeys(GATEWAYS, "")
                for name in sorted(GATEWAYS, reverse=turn % 2 == 1):
                    with gateway(name, urls, GATEWAYS[name]) as server:
                        row[name] = describe(asyncio.run(play(server.url, rate, args.seconds, seed)))
                print(*row.values(), sep=" | ", flush=True)
                rows.append(row)
    (args.out / "real-on-time.md").write_text(table(rows) + "\n")
    print(table(rows, padded=True))


if __name__ == "__main__":
    main()
