"""The four workloads on which schedulers are compared, and the loads at which they run.

A workload's knee is the highest rate at which the best peer, on its defaults, keeps 90% of requests on time.
Loads are given as multiples of it.
"""

import argparse
from dataclasses import dataclass
from typing import TypeVar

from kvgate._core_types.simulation import HttpEndpoint, ReplayConfig

Figure = TypeVar("Figure")

TTFT_TARGET_SECONDS = 1
#: A reply is judged by its token gap too, so a run with a TTFT target also has this target.
TOKEN_GAP_TARGET_SECONDS = 0.06
TTFT_TARGET_FLAGS = (
    "--ttft-target",
    str(TTFT_TARGET_SECONDS),
    "--token-gap-target",
    str(TOKEN_GAP_TARGET_SECONDS),
)
#: How long a replay waits after its last request. A reply that takes longer is late, unless its output is one
#: of the longest in thousands.
_STRAGGLER_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Load:
    knee_multiple: float
    #: Whether kvgate runs with a TTFT target at this load.
    has_ttft_target: bool = False

    def rate(self, knee: float) -> float:
        return round(knee * self.knee_multiple, 1)

    def kvgate_flags(self) -> tuple[str, ...]:
        return TTFT_TARGET_FLAGS if self.has_ttft_target else ()


@dataclass(frozen=True)
class Workload:
    replay: ReplayConfig
    #: Requests a second at which `make on-time` starts its search for the knee.
    guessed_knee: float
    #: The knee that it found, for the benchmarks that run no peer.
    knee: float
    #: The loads beyond the knee, lightest first.
    overloads: list[Load]

    @property
    def name(self) -> str:
        return self.replay["workload"]

    @property
    def loads(self) -> list[Load]:
        return [Load(1), *self.overloads]


def workloads(trace: str | None) -> list[Workload]:
    """`trace` is the path of Mooncake's conversation trace. Without it there are three workloads."""
    chosen = [
        Workload(
            {"workload": "pools"},
            guessed_knee=19.0,
            knee=19.0,
            overloads=[Load(1.25), Load(1.9, has_ttft_target=True)],
        ),
        Workload(
            {"workload": "documents"},
            guessed_knee=100.0,
            knee=115.8,
            overloads=[Load(1.35, has_ttft_target=True)],
        ),
        Workload(
            {"workload": "agents"}, guessed_knee=60.0, knee=38.7, overloads=[Load(1.5, has_ttft_target=True)]
        ),
    ]
    if trace:
        replay: ReplayConfig = {"workload": "mooncake", "trace": trace, "duration": 30}
        replay |= {"input_scale": 0.125, "output_scale": 0.25}
        chosen.append(
            Workload(replay, guessed_knee=23.0, knee=30.8, overloads=[Load(1.7, has_ttft_target=True)])
        )
    return chosen


def add_trace_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", help="Mooncake's conversation trace; without it that workload is left out")


def simulated_endpoint(gateway_url: str, replica_urls: list[str]) -> HttpEndpoint:
    """Where a replay sends its requests, for a gateway in front of simulated replicas."""
    return {
        "url": gateway_url,
        "model": "sim-model",
        "replica_urls": replica_urls,
        "straggler_timeout": _STRAGGLER_TIMEOUT_SECONDS,
        "simulated": True,
    }


def measured(figure: Figure | None) -> Figure:
    """Unwraps a figure of a report that a benchmark cannot do without."""
    if figure is None:
        raise ValueError("the replay did not measure this figure: no request of that kind was counted")
    return figure
