"""A run's timings, kept apart from Locust's statistics, where each token would count as a request."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from loadtest.harness.replies import Reply


@dataclass
class Timings:
    """A histogram of durations, in seconds."""

    total: float = 0
    #: Keyed by the duration to three significant digits, so that a long run's memory is bounded.
    counts: Counter[float] = field(default_factory=Counter)

    def add(self, seconds: float) -> None:
        self.total += seconds
        self.counts[float(f"{seconds:.3g}")] += 1

    def summary(self) -> dict[str, float] | None:
        if not self.counts:
            return None
        values = sorted(self.counts)
        cumulative = list(accumulate(self.counts[value] for value in values))
        count = cumulative[-1]
        percentiles = {
            f"p{p}": values[bisect_left(cumulative, math.ceil(count * p / 100))] for p in (50, 90, 99)
        }
        return {"count": count, "mean": self.total / count, **percentiles, "max": values[-1]}


class Tally:
    """A run's failures and timings. Only whole replies are timed, so a quick refusal improves no latency."""

    def __init__(self) -> None:
        self.failures = 0
        self.timings = {name: Timings() for name in ("latency", "ttft", "token_gap")}

    @property
    def requests(self) -> int:
        return self.timings["latency"].counts.total()

    def add(self, sent: float, ended: float, stream: Reply | None) -> None:
        self.timings["latency"].add(ended - sent)
        if stream:
            self.timings["ttft"].add(stream.arrivals[0] - sent)
            for earlier, later in pairwise(stream.arrivals):
                self.timings["token_gap"].add(later - earlier)

    def export(self) -> dict[str, Any]:
        """For a worker's report to its master."""
        timings = {name: (each.total, list(each.counts.items())) for name, each in self.timings.items()}
        return {"failures": self.failures, "timings": timings}

    def merge(self, exported: dict[str, Any]) -> None:
        self.failures += exported["failures"]
        for name, (total, counts) in exported["timings"].items():
            self.timings[name].total += total
            self.timings[name].counts.update(dict(counts))
