"""Samples CPU time throughout, since only Locust knows, afterwards, when its load began and ended."""

import os
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping

import psutil

#: Gives the CPU seconds used so far, or None if they cannot be read.
Clock = Callable[[], float | None]


def cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def idle_seconds() -> float:
    """The mean over our cores. Whatever is not idle is lost to us, be it to a neighbour or a hypervisor."""
    times = psutil.cpu_times(percpu=True)
    # Some containers list fewer cores than they number.
    ours = [times[core] for core in cores() if core < len(times)] or times
    return sum(each.idle + getattr(each, "iowait", 0.0) for each in ours) / len(ours)


class Samples:
    def __init__(self, clocks: Mapping[str, Clock]) -> None:
        self._clocks = clocks
        self._series: dict[str, list[tuple[float, float]]] = {name: [] for name in clocks}

    def take(self) -> None:
        for name, clock in self._clocks.items():
            if (seconds := clock()) is not None:
                self._series[name].append((time.time(), seconds))

    def percent(self, name: str, start: float, end: float) -> float | None:
        """Of one core, between two times. None unless there are samples on both sides."""
        series = self._series[name]
        if not series or not series[0][0] < start < end <= series[-1][0]:
            return None

        def at(moment: float) -> float:
            index = bisect_left(series, (moment,))
            (earlier, before), (later, after) = series[index - 1 : index + 1]
            return before + (after - before) * (moment - earlier) / (later - earlier)

        return 100 * (at(end) - at(start)) / (end - start)
