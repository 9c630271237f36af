"""Samples CPU time throughout a run, since the load's start and end are known only from Locust's summary."""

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
    """The mean idle time of our cores. Time taken by other programs or by a hypervisor counts as busy."""
    times = psutil.cpu_times(percpu=True)
    # Some containers list fewer cores than they number.
    ours = [times[core] for core in cores() if core < len(times)] or times
    return sum(each.idle + getattr(each, "iowait", 0.0) for each in ours) / len(ours)


class Samples:
    """Readings of several named clocks, each with the time at which it was taken."""

    def __init__(self, clocks: Mapping[str, Clock]) -> None:
        self._clocks = clocks
        self._series: dict[str, list[tuple[float, float]]] = {name: [] for name in clocks}

    def take(self) -> None:
        for name, clock in self._clocks.items():
            if (seconds := clock()) is not None:
                self._series[name].append((time.time(), seconds))

    def percent(self, name: str, start: float, end: float) -> float | None:
        """CPU use between two times, as a percentage of one core. None unless samples surround them."""
        series = self._series[name]
        times = [taken for taken, _ in series]
        if not times or not times[0] < start < end <= times[-1]:
            return None

        def at(moment: float) -> float:
            index = bisect_left(times, moment)
            (earlier, before), (later, after) = series[index - 1 : index + 1]
            return before + (after - before) * (moment - earlier) / (later - earlier)

        return 100 * (at(end) - at(start)) / (end - start)
