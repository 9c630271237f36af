"""What one hop costs: kvgate beside its peers, with nginx as the floor. `make bench` runs this."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from kvgate._support.process import raise_file_limit
from kvgate._support.simulation import simulated_fleet

from loadtest.bench.hop.report import write_report
from loadtest.harness.gateways import PEERS, gateway
from loadtest.harness.nginx import nginx
from loadtest.harness.processes import Server, free_port, pinned, started

TOOL = str(Path(os.environ.get("CARGO_TARGET_DIR", "target")) / "release/kvgate-hop")
GATEWAYS = ["kvgate", *PEERS, "nginx", "uvicorn"]
REPLICAS, CONNECTIONS, HELD_STREAMS = 4, 150, 5000
*LOAD_CORES, GATEWAY_CORE = sorted(os.sched_getaffinity(0))


@contextlib.contextmanager
def instant_replicas(stream: tuple[int, int] | None = None) -> Iterator[list[str]]:
    """They describe themselves as a simulated vLLM replica does, and answer without doing any work."""
    with simulated_fleet({"fleet": [{"kv_tokens": 2_000_000}]}) as (url,):
        pages = {
            path: httpx.get(url + path).text for path in ("/health", "/v1/models", "/metrics", "/version")
        }
    ports = [free_port() for _ in range(REPLICAS - 1)]

    def command(port: int) -> list[str]:
        ports.append(port)
        return [
            TOOL,
            "backend",
            json.dumps(
                {
                    "ports": ports,
                    "pages": pages,
                    "stream": stream and {"events": stream[0], "gap_ms": stream[1]},
                }
            ),
        ]

    with started(command, cores=LOAD_CORES):
        yield [f"http://127.0.0.1:{port}" for port in ports]


def in_front(name: str, urls: list[str]) -> contextlib.AbstractContextManager[Server]:
    def uvicorn(port: int) -> list[str]:
        app = ["kvgate:create_app", "--factory", "--no-access-log", "--port", str(port)]
        return ["env", f"KVGATE_BACKENDS={','.join(urls)}", sys.executable, "-m", "uvicorn", *app]

    cores = [GATEWAY_CORE]
    if name == "uvicorn":
        return started(uvicorn, cores=cores)
    return nginx(urls, cores) if name == "nginx" else gateway(name, urls, cores=cores)


def load_command(url: str, seconds: float, **changes: Any) -> list[str]:
    config = {"connections": CONNECTIONS, "prompt_bytes": 2048, "stream": False, "seconds": seconds} | changes
    return [*pinned(LOAD_CORES), TOOL, "load", json.dumps(config | {"port": httpx.URL(url).port})]


def result_of(output: bytes, what: object) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(output)
    if result["failures"] or not result["requests"]:
        raise SystemExit(f"{result['failures']} requests failed, so the run says nothing: {what}")
    return result


def load(url: str, seconds: float, **changes: Any) -> dict[str, Any]:
    return result_of(
        subprocess.check_output(load_command(url, seconds, **changes), timeout=seconds + 120), url
    )


def cost(server: Server, seconds: float, **changes: Any) -> dict[str, Any]:
    load(server.url, seconds / 4, **changes)
    before = server.cpu_seconds()
    return load(server.url, seconds, **changes) | {"cpu": server.cpu_seconds() - before}


def measure(names: list[str], rounds: int, seconds: float) -> dict[str, Any]:
    """For each row and gateway, a figure from each round. All the gateways take turns within a round."""
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def turns() -> Iterator[str]:
        for number in range(rounds):
            yield from names[number % len(names) :] + names[: number % len(names)]
            print(".", end="", file=sys.stderr, flush=True)

    with instant_replicas() as urls, contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(in_front(name, urls)) for name in names}
        for name in turns():
            run = cost(servers[name], seconds)
            rows["cpu_2k"][name].append(run["cpu"] / run["requests"])
            rows["top_rate"][name].append(run["requests"] / run["seconds"])
            rows["memory"][name].append(servers[name].resident_bytes())
        rate = max(statistics.median(rows["top_rate"][name]) for name in names if name in PEERS) / 2
        for name in turns():
            direct, through = (
                load(urls[0], seconds / 2, rate=rate),
                load(servers[name].url, seconds, rate=rate),
            )
            for percentile in ("p50", "p99"):
                rows[percentile][name].append(through[percentile] - direct[percentile])
        for name in turns():
            run = cost(servers[name], seconds, prompt_bytes=65_536)
            rows["cpu_64k"][name].append(run["cpu"] / run["requests"])
            rows["memory_64k"][name].append(servers[name].resident_bytes())
    with instant_replicas(stream=(100, 20)) as urls, contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(in_front(name, urls)) for name in names}
        for name in turns():
            # A stream lasts 2 s, so at this rate all the connections fill, each at its own moment.
            run = cost(servers[name], seconds, stream=True, rate=CONNECTIONS / 2)
            rows["cpu_event"][name].append(run["cpu"] / run["events"])
    return {"version": 1, "rounds": rounds, "seconds": seconds, "latency_rate": rate, "rows": rows}


def hold_streams() -> dict[str, float]:
    """Opens the streams over five seconds; each then has an event a second for fifteen."""
    with instant_replicas(stream=(15, 1000)) as urls, in_front("kvgate", urls) as server:
        idle, most, memory = server.resident_bytes(), 0, 0
        options = {"connections": HELD_STREAMS, "rate": HELD_STREAMS / 5, "stream": True}
        with subprocess.Popen(load_command(server.url, 5, **options), stdout=subprocess.PIPE) as client:
            while client.poll() is None:
                time.sleep(1)
                backends = httpx.get(f"{server.url}/admin/backends").json()["backends"]
                most = max(most, sum(backend["in_flight_requests"] for backend in backends))
                memory = max(memory, server.resident_bytes())
            completed = result_of(client.communicate()[0], "held streams")["requests"]
    return {"open": most, "completed": completed, "bytes_a_stream": (memory - idle) / most}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--gateways", nargs="+", choices=GATEWAYS, default=GATEWAYS)
    parser.add_argument("--out", type=Path, default=Path("results/hop"))
    args = parser.parse_args()
    if not LOAD_CORES or "kvgate" not in args.gateways or not set(args.gateways) & set(PEERS):
        parser.error("this needs two cores, kvgate and a peer")
    if "nginx" in args.gateways and not shutil.which("nginx"):
        parser.error("install nginx, or leave it out with --gateways")
    raise_file_limit()
    results = measure(args.gateways, args.rounds, args.seconds) | {"held_streams": hold_streams()}
    print("\n" + write_report(results, args.out))


if __name__ == "__main__":
    main()
