"""One run of a scenario, from its start to its summary."""

import time
from typing import Any

import psutil

from loadtest.harness import host
from loadtest.harness.tables import figure, table
from loadtest.scenario.endpoint import Endpoint
from loadtest.scenario.tally import Tally

Summary = dict[str, Any]


class Run:
    """A run's clock, CPU readings and tally. `server` is the process under test, if it is on this machine."""

    def __init__(self, endpoint: Endpoint, server: psutil.Process | None) -> None:
        self.endpoint = endpoint
        self._server = server
        self.restart()

    def restart(self) -> None:
        self.tally = Tally()
        #: The CPU of each worker in a distributed run, as a percentage of one core.
        self.workers: dict[str, float] = {}
        self._server_cpu = self._server_seconds()
        self._own_cpu = time.process_time()
        self._started = time.time()
        self._closing: Summary | None = None

    @property
    def is_open(self) -> bool:
        return self._closing is None

    def own_cpu_percent(self) -> float:
        return 100 * (time.process_time() - self._own_cpu) / max(time.time() - self._started, 1e-3)

    def close(self) -> Summary:
        """Stops the clock, before Locust stops the users: with many of them, that takes a while."""
        if self._closing is None:
            seconds, own = time.time() - self._started, self.own_cpu_percent()
            before, after = self._server_cpu, self._server_seconds()
            server = None if before is None or after is None else 100 * (after - before) / seconds
            self._closing = {
                "started": self._started,
                "seconds": seconds,
                "host_cpu_percent": server,
                "generator_cpu_percent": [own],
            }
        return self._closing

    def summary(self) -> Summary:
        closing = self.close()
        return {
            "version": 1,
            "url": self.endpoint.url,
            "engine": self.endpoint.engine,
            "model": self.endpoint.model,
            "requests": self.tally.requests,
            "failures": self.tally.failures,
            "requests_per_second": self.tally.requests / closing["seconds"],
            **{f"{name}_s": timings.summary() for name, timings in self.tally.timings.items()},
            **closing,
            "generator_cpu_percent": list(self.workers.values()) or closing["generator_cpu_percent"],
        }

    def _server_seconds(self) -> float | None:
        return host.cpu_seconds(self._server) if self._server else None


def describe(summary: Summary) -> str:
    """The summary as text: the columns of the published L4 benchmark, then percentiles."""
    totals = {
        "Engine": summary["engine"],
        "Requests": f"{summary['requests']:,}",
        "Requests/s": f"{summary['requests_per_second']:,.2f}",
        "Mean latency": figure("{:.4f} s", (summary["latency_s"] or {}).get("mean")),
        "Host CPU": figure("{:.0f}%", summary["host_cpu_percent"]),
        "Failures": f"{summary['failures']:,}",
    }
    names = {"latency_s": "Latency", "ttft_s": "TTFT", "token_gap_s": "Token gap"}
    spreads = [
        {"ms": name} | {key: f"{1e3 * value:,.1f}" for key, value in summary[field].items() if key != "count"}
        for field, name in names.items()
        if summary[field]
    ]
    busiest = max(summary["generator_cpu_percent"])
    generator = f"The load generator's busiest process used {busiest:.0f}% of a core."
    if busiest >= host.SATURATED_CPU_PERCENT:
        generator += " It was the limit, so the server may be faster than this: add --processes."
    parts = [
        f"{summary['model']} at {summary['url']}, for {summary['seconds']:.1f} s",
        table([totals], padded=True),
        *([table(spreads, padded=True)] if spreads else []),
        "Host CPU is that of the process at this address and its children, if it is on this machine.",
        generator,
    ]
    return "\n\n".join(parts)
