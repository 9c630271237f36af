"""The four workloads on which schedulers are compared."""

from collections.abc import Sequence
from typing import TypeVar

from kvgate._core_types.simulation import ReplayConfig

Figure = TypeVar("Figure")

#: Requests a second at which the search for each knee starts.
GUESSED_KNEES = {"pools": 19.0, "documents": 100.0, "agents": 60.0, "mooncake": 23.0}
#: The knees that it found, for the benchmarks that run no peer.
KNEES = {"pools": 19.0, "documents": 115.8, "agents": 38.7, "mooncake": 30.8}
#: Multiples of the knee, and whether kvgate has a first-token target there.
OVERLOADS = {
    "pools": [(1.25, False), (1.9, True)],
    "documents": [(1.35, True)],
    "agents": [(1.5, True)],
    "mooncake": [(1.7, True)],
}


def workloads(trace: str | None) -> dict[str, ReplayConfig]:
    replays: dict[str, ReplayConfig] = {name: {"workload": name} for name in ("pools", "documents", "agents")}
    if trace:
        scaled: ReplayConfig = {"input_scale": 0.125, "output_scale": 0.25, "duration": 30}
        replays["mooncake"] = {"workload": "mooncake", "trace": trace, **scaled}
    return replays


def measured(figure: Figure | None) -> Figure:
    """A figure of a report that a benchmark cannot do without."""
    if figure is None:
        raise ValueError("the replay did not measure this figure: no request of that kind was counted")
    return figure


def markdown(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(heads) - 1)
    return "".join(f"| {' | '.join(line)} |\n" for line in [heads, rule, *lines])
