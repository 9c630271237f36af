"""Runs the load generator of rust/hop against one URL."""

import json
import subprocess
from dataclasses import asdict, dataclass

import httpx

from loadtest.bench.hop.servers import HOP_TOOL, LOAD_CORES
from loadtest.harness.processes import pinned

#: How long the requests that are open at the end of a load may take to finish.
_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Load:
    """The load generator's settings."""

    #: No request begins after this.
    seconds: float
    connections: int = 150
    prompt_bytes: int = 2048
    stream: bool = False
    #: Requests a second over all connections. Without it, each sends as fast as it is answered.
    rate: float | None = None

    def command(self, url: str) -> list[str]:
        config = asdict(self) | {"port": httpx.URL(url).port}
        return [*pinned(LOAD_CORES), HOP_TOOL, "load", json.dumps(config)]

    def run(self, url: str) -> "LoadResult":
        output = subprocess.check_output(self.command(url), timeout=self.seconds + _GRACE_SECONDS)
        return read_result(output, url)


@dataclass(frozen=True)
class LoadResult:
    requests: int
    #: Streamed events received.
    events: int
    failures: int
    seconds: float
    #: Latency percentiles, in seconds.
    p50: float
    p99: float


def read_result(output: bytes, url: str) -> LoadResult:
    """Ends the benchmark if a request failed, since a gateway that fails requests would seem cheap."""
    result = LoadResult(**json.loads(output))
    if result.failures or not result.requests:
        raise SystemExit(f"{result.failures} requests to {url} failed and {result.requests} completed")
    return result
