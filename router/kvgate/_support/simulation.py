"""Simulated fleets, and the reports of replays."""

import contextlib
from collections.abc import Iterator, Mapping

from rich.table import Table

from kvgate._core import SimServer, replay_fleet
from kvgate._core_types.simulation import Percentiles, ReplayConfig, Summary
from kvgate._support.tables import count, percent, table


@contextlib.contextmanager
def simulated_fleet(replay: ReplayConfig) -> Iterator[list[str]]:
    """Serves the replicas that a replay is meant for on loopback, and gives their URLs."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(contextlib.closing(SimServer(replica, "127.0.0.1", 0)))
            for replica in replay_fleet(replay)
        ]
        yield [f"http://127.0.0.1:{server.port}" for server in servers]


def summary_table(label: str, summaries: Mapping[str, Summary]) -> Table:
    rows = table(
        label,
        "Sent",
        "On\ntime",
        "Refused",
        "TTFT ms\np50/p99",
        "Gap ms\np50/p99",
        "Cache\nhits",
        "Pre-\nempted",
    )
    for name, summary in summaries.items():
        rows.add_row(
            name,
            count(summary["sent"]),
            percent(summary["on_time"]),
            count(summary["refused"]),
            _milliseconds(summary["ttft"]),
            _milliseconds(summary["token_gap"]),
            percent(summary["hit_rate"]),
            count(summary["preemptions"]),
        )
    return rows


def _milliseconds(times: Percentiles | None) -> str:
    return "-" if times is None else f"{times['p50'] * 1e3:.0f}/{times['p99'] * 1e3:.0f}"
