"""Runs simulated replicas, for the demo and the benchmarks."""

import contextlib
from collections.abc import Iterator

from kvgate._core import SimServer, replay_fleet
from kvgate._core_types.simulation import ReplayConfig


@contextlib.contextmanager
def simulated_fleet(replay: ReplayConfig) -> Iterator[list[str]]:
    """Serves the replicas that a replay is meant for on loopback, and gives their URLs."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(contextlib.closing(SimServer(replica, "127.0.0.1", 0)))
            for replica in replay_fleet(replay)
        ]
        yield [f"http://127.0.0.1:{server.port}" for server in servers]
