"""Starts servers on loopback, and measures them."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import httpx
import psutil

KVGATE = [sys.executable, "-m", "kvgate"]
_START_SECONDS = 90
# Below the range that outgoing connections use, so that none takes a port between its choice and its use.
_PORTS = itertools.count(os.getpid() * 97)


def free_port() -> int:
    for number in itertools.islice(_PORTS, 10_000):
        port = 20_000 + number % 9_000
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port from 20000 to 29000 is free")


@dataclass
class Server:
    url: str
    process: psutil.Process

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.family())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self.family())


@contextlib.contextmanager
def started(
    command: Callable[[int], Sequence[str]],
    ready_path: str = "/health",
    cores: Sequence[int] = (),
    port: int | None = None,
) -> Iterator[Server]:
    """Runs the command that `command` gives for a port, until `ready_path` answers 200 there."""
    port = port or free_port()
    argv = [*pinned(cores), *command(port)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVGATE_")}
    # With no bytecode cache, each start would compile its Python anew, and keep the memory that it took.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, stdout=log, stderr=log, env=environment) as child,
    ):
        server = Server(f"http://127.0.0.1:{port}", psutil.Process(child.pid))
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(server.url + ready_path):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(
                        f"{' '.join(argv)} did not start:\n{log.read()[-3000:].decode(errors='replace')}"
                    )
                time.sleep(0.1)
            yield server
        finally:
            # Killed, since some gateways drain for minutes.
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in server.family():
                    process.kill()


def pinned(cores: Sequence[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores))] if cores else []


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=2, trust_env=False, verify=False).is_success
    except httpx.HTTPError:
        return False
