"""Two gateways on one budget beside one gateway, and the load on their store. `make several` runs this."""

import argparse
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from kvgate._core import replay_http
from kvgate._core_types.simulation import HttpEndpoint, ReplayConfig
from kvgate._support.process import raise_file_limit
from kvgate._support.simulation import simulated_fleet
from redis import Redis

from loadtest.bench.workloads import KNEES, OVERLOADS, markdown, workloads
from loadtest.harness.gateways import gateway
from loadtest.harness.nginx import nginx
from loadtest.harness.processes import free_port
from loadtest.harness.store import store


def fronted(stack: contextlib.ExitStack, urls: list[str], gateways: int, flags: list[str]) -> str:
    servers = [stack.enter_context(gateway("kvgate", urls, flags)) for _ in range(gateways)]
    return stack.enter_context(nginx([server.url for server in servers], at_random=True)).url


def on_time(replay: ReplayConfig, gateways: int, has_target: bool) -> str:
    with contextlib.ExitStack() as stack:
        urls, flags = stack.enter_context(simulated_fleet(replay)), ["--ttft-target", "1"] * has_target
        if gateways > 1:
            stack.enter_context(store(port := free_port()))
            flags += ["--state-url", f"redis://127.0.0.1:{port}"]
        endpoint: HttpEndpoint = {
            "url": fronted(stack, urls, gateways, flags),
            "replica_urls": urls,
            "straggler_timeout": 30,
        }
        overall = replay_http(replay, endpoint)["overall"]
    print(replay["workload"], replay["rate"], gateways, overall["on_time"], flush=True)
    return f"{overall['on_time']:.1%} ({overall['preemptions']})"


def store_load(gateways: int, ranks: int) -> list[str]:
    """Under 40 requests a second, which keep every gateway at its busy pace."""
    replay: ReplayConfig = {
        "workload": "documents",
        "rate": 40,
        "duration": 6,
        "fleet": [{"ranks": ranks // 4}] * 4,
    }
    with contextlib.ExitStack() as stack:
        process = psutil.Process(stack.enter_context(store(port := free_port())).pid)
        flags, redis = ["--state-url", f"redis://127.0.0.1:{port}"], stack.enter_context(Redis(port=port))
        url = fronted(stack, stack.enter_context(simulated_fleet(replay)), gateways, flags)

        def read() -> list[float]:
            info: Any = redis.info("all")
            traffic = info["total_net_input_bytes"] + info["total_net_output_bytes"]
            return [time.monotonic(), info["cmdstat_evalsha"]["calls"], traffic, sum(process.cpu_times()[:2])]

        before = read()
        replay_http(replay, {"url": url})
        seconds, calls, traffic, cpu = (after - was for after, was in zip(read(), before, strict=True))
    return [
        f"{gateways}, {ranks}",
        f"{calls / seconds:.0f}",
        f"{traffic / seconds / 1e6:.2f}",
        f"{cpu / seconds:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="Mooncake's conversation trace; without it that workload is left out")
    parser.add_argument("--out", type=Path, default=Path("results/several"))
    args = parser.parse_args()
    raise_file_limit()
    rows = [
        (f"{name}, {load:g}x", replay | {"rate": round(KNEES[name] * load, 1)}, has_target)
        for name, replay in workloads(args.trace).items()
        for load, has_target in [(1, False), *OVERLOADS[name]]
    ]
    with ThreadPoolExecutor(2) as pool:
        runs = [
            (title, [pool.submit(on_time, replay, n, target) for n in (1, 2)])
            for title, replay, target in rows
        ]
        lines = [[title, *(run.result() for run in pair)] for title, pair in runs]
    loads = [store_load(*size) for size in [(2, 4), (2, 64), (2, 256), (8, 4), (8, 64)]]
    text = markdown(["On time (preemptions)", "One gateway", "Two gateways"], lines) + "\n"
    text += markdown(["Gateways, backends", "Calls/s", "MB/s", "Store's CPU, of a core"], loads)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "several.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
