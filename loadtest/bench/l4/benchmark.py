"""The order of the runs, and the replicas that they use."""

import contextlib
import platform
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version

import httpx

from loadtest.bench.l4 import cpu
from loadtest.bench.l4.calibration import Timing, calibrated
from loadtest.bench.l4.measure import measure
from loadtest.bench.l4.results import DIRECT, KVGATE, PROXY, Measurement, Results
from loadtest.harness.processes import KVGATE as KVGATE_COMMAND
from loadtest.harness.processes import started
from loadtest.scenario.endpoint import Endpoint, EndpointError, discover
from loadtest.scenario.l4_workload import PAYLOADS, PUBLISHED


@dataclass(frozen=True)
class Benchmark:
    """Runs one replica by each path, then a growing fleet through kvgate. `users_each` is per replica."""

    users_each: int
    seconds: int

    def on_simulated(self, replicas: int, slowdown: float) -> Results:
        timings = [calibrated(engine) for engine in PUBLISHED]
        paths = []
        for timing in timings:
            with _simulated(timing, 1) as fleet:
                paths += self._paths(fleet)
        with _simulated(calibrated("vllm", slowdown), replicas) as fleet:
            scaling = self._scaling(fleet)
        return Results(_machine(), fleet[0].model, self.seconds, [], timings, slowdown, paths, scaling)

    def on_given(self, addresses: Sequence[str], model: str) -> Results:
        fleet = _ready(addresses, model)
        urls, paths = [replica.url for replica in fleet], self._paths(fleet)
        return Results(_machine(), fleet[0].model, self.seconds, urls, [], 1, paths, self._scaling(fleet))

    def _paths(self, fleet: Sequence[Endpoint]) -> list[Measurement]:
        return [self._measure(path, fleet[:1]) for path in (DIRECT, PROXY, KVGATE)]

    def _scaling(self, fleet: Sequence[Endpoint]) -> list[Measurement]:
        sizes = {2**power for power in range(len(fleet).bit_length())} | {len(fleet)}
        return [self._measure(KVGATE, fleet[:size]) for size in sorted(sizes)]

    def _measure(self, path: str, fleet: Sequence[Endpoint]) -> Measurement:
        run = measure(path, fleet, self.users_each, self.seconds)
        outcome = f"{run.requests_per_second:,.1f} requests/s, {run.failures:,} failures"
        print(f"{run.replicas} x {run.engine_name}, {path}: {outcome}", file=sys.stderr)
        return run


@contextlib.contextmanager
def _simulated(timing: Timing, count: int) -> Iterator[list[Endpoint]]:
    def command(port: int) -> list[str]:
        return [*KVGATE_COMMAND, "sim", "--port", str(port), *timing.flags()]

    with contextlib.ExitStack() as stack:
        yield _ready([stack.enter_context(started(command)).url for _ in range(count)], "")


def _ready(addresses: Sequence[str], model: str) -> list[Endpoint]:
    model = model or discover(addresses[0]).model
    fleet = [discover(address, model=model) for address in addresses]
    if len({replica.url for replica in fleet}) < len(fleet):
        raise EndpointError("the same replica is named twice")
    with ThreadPoolExecutor() as threads:
        list(threads.map(_warm, fleet))
    return fleet


def _warm(replica: Endpoint) -> None:
    """Puts every payload's prompt in the replica's cache, so that its first run is like its later ones."""
    body = {"model": replica.model, "prompt": [payload["prompt"] for payload in PAYLOADS], "max_tokens": 1}
    try:
        reply = httpx.post(f"{replica.url}/v1/completions", json=body, timeout=600, trust_env=False)
    except httpx.HTTPError as error:
        raise EndpointError(f"{replica.url} failed the warm-up: {error!r}") from None
    if not reply.is_success:
        raise EndpointError(
            f"{replica.url} answered the warm-up with {reply.status_code}: {reply.text[:300]}"
        )


def _machine() -> str:
    hardware = f"{len(cpu.cores())} cores, {platform.system()} {platform.machine()}"
    return f"{hardware}; Python {platform.python_version()}, Locust {version('locust')}"
