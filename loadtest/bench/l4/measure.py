"""One Locust run, by one path, to some replicas."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from loadtest.bench.l4 import cpu
from loadtest.bench.l4.results import DIRECT, PROXY, Cpu, Measurement
from loadtest.harness import host
from loadtest.harness.gateways import gateway
from loadtest.harness.processes import free_port, started
from loadtest.scenario.endpoint import Endpoint
from loadtest.scenario.run import Summary

_HERE = Path(__file__).parent
_LOCUSTFILE = _HERE.parents[1] / "l4_scaling.py"
_SAMPLE_SECONDS = 0.5
_GRACE_SECONDS = 120


def measure(path: str, replicas: Sequence[Endpoint], users_each: int, seconds: int) -> Measurement:
    users = users_each * len(replicas)
    flags = ["--users", str(users), "--run-time", str(seconds), "--model", replicas[0].model]
    # One process can drive two or three L4s, and more of them help only where cores are spare.
    if (processes := min(len(replicas) // 2, len(cpu.cores()) // 4)) > 1:
        port = str(free_port())
        flags += ["--processes", str(processes), "--master-port", port]
        flags += ["--master-bind-host", "127.0.0.1", "--master-bind-port", port]
    with _front(path, [replica.url for replica in replicas]) as url:
        clocks = {replica.url: _clock(replica.url) for replica in replicas}
        samples = cpu.Samples(clocks | {"idle": cpu.idle_seconds})
        summary = _locust(["--host", url, *flags], samples, seconds + _GRACE_SECONDS)
    window = summary["started"], summary["started"] + summary["seconds"]
    idle = samples.percent("idle", *window)
    used = Cpu(
        generator=summary["generator_cpu_percent"],
        gateway=None if path == DIRECT else summary["host_cpu_percent"],
        replicas=[samples.percent(replica.url, *window) for replica in replicas],
        machine=None if idle is None else max(0, 100 - idle),
    )
    figures = {name: summary[name] for name in ("requests", "failures", "requests_per_second", "latency_s")}
    return Measurement(replicas[0].engine, path, len(replicas), users, cpu_percent=used, **figures)


@contextlib.contextmanager
def _front(path: str, urls: Sequence[str]) -> Iterator[str]:
    def proxy(port: int) -> list[str]:
        return [sys.executable, str(_HERE / "plain_proxy.py"), str(port), urls[0]]

    if path == DIRECT:
        yield urls[0]
        return
    with started(proxy, "/v1/models") if path == PROXY else gateway("kvgate", urls) as server:
        yield server.url


def _clock(url: str) -> cpu.Clock:
    process = host.listener(url)
    return functools.partial(host.cpu_seconds, process) if process else lambda: None


def _locust(flags: Sequence[str], samples: cpu.Samples, limit: float) -> Summary:
    # Locust also takes settings from variables and from files in its working folder.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        summary_file = Path(folder, "summary.json")
        command = [sys.executable, "-m", "locust", "-f", str(_LOCUSTFILE), "--headless"]
        command += ["--only-summary", "--summary-file", str(summary_file), *flags]
        deadline = time.monotonic() + limit
        samples.take()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=environment
        ) as locust:
            try:
                while locust.poll() is None and time.monotonic() < deadline:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        locust.wait(_SAMPLE_SECONDS)
                    samples.take()
            finally:
                if locust.poll() is None:
                    workers = psutil.Process(locust.pid).children()
                    locust.kill()
                    for worker in workers:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            worker.kill()
        log.seek(0)
        output = log.read()[-3000:]
        summary: Summary = json.loads(summary_file.read_text()) if summary_file.exists() else {}
    # Failed requests are a result. Any other trouble would make the figures wrong.
    if not summary or (locust.returncode and summary["requests"] and not summary["failures"]):
        raise RuntimeError(f"Locust did not finish its run:\n{output}")
    if locust.returncode:
        print(output, file=sys.stderr)
    return summary
