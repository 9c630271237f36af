"""What a benchmark measured, and what follows from it."""

from dataclasses import asdict, dataclass
from typing import Any

from loadtest.bench.l4.calibration import Timing
from loadtest.harness.host import SATURATED_CPU_PERCENT
from loadtest.scenario.l4_workload import PUBLISHED

#: The paths by which requests reach a replica.
DIRECT, PROXY, KVGATE = "direct", "FastAPI + httpx", "kvgate"
#: The thresholds of the two checks: kvgate's rate against the direct one, and four replicas' against one's.
MIN_FRACTION_OF_DIRECT = 0.98
MIN_SPEEDUP_ON_FOUR = 3.8
#: From this use of all its cores, the machine is taken to be the bottleneck.
BUSY_MACHINE_PERCENT = 90


@dataclass(frozen=True)
class Cpu:
    """Percentages of one core; `machine` is of all cores. None where the process is not on this machine."""

    generator: list[float]
    gateway: float | None
    replicas: list[float | None]
    machine: float | None


@dataclass(frozen=True)
class Measurement:
    """The result of one Locust run."""

    engine: str
    path: str
    replicas: int
    users: int
    requests: int
    failures: int
    requests_per_second: float
    latency_s: dict[str, float] | None
    cpu_percent: Cpu

    @property
    def engine_name(self) -> str:
        return PUBLISHED[self.engine].name if self.engine in PUBLISHED else self.engine

    @property
    def failed(self) -> bool:
        return self.failures > 0 or self.requests == 0

    def relative_to(self, other: "Measurement") -> float | None:
        return self.requests_per_second / other.requests_per_second if other.requests else None

    def limits(self) -> list[str]:
        """What ran out of CPU, other than the replicas."""
        cpu = self.cpu_percent
        saturated = {
            "load generator": max(cpu.generator) >= SATURATED_CPU_PERCENT,
            "gateway": (cpu.gateway or 0) >= SATURATED_CPU_PERCENT,
            "machine": (cpu.machine or 0) >= BUSY_MACHINE_PERCENT,
        }
        return [name for name, is_limit in saturated.items() if is_limit]


@dataclass(frozen=True)
class Check:
    """The ratio of two runs' request rates, against the least that it should be."""

    claim: str
    least: float
    measured: float | None
    #: "met", "missed", or "inconclusive" if the runs compared say nothing about kvgate.
    verdict: str


@dataclass(frozen=True)
class Results:
    """Every run of one benchmark, and the conditions that they ran under."""

    machine: str
    model: str
    seconds: int
    #: Empty if the replicas were simulated.
    urls: list[str]
    calibration: list[Timing]
    slowdown: float
    #: One replica, by each path.
    paths: list[Measurement]
    #: Through kvgate, from one replica up.
    scaling: list[Measurement]

    @property
    def simulated(self) -> bool:
        return not self.urls

    @property
    def runs(self) -> list[Measurement]:
        return self.paths + self.scaling

    def direct(self, engine: str) -> Measurement:
        return next(run for run in self.paths if (run.engine, run.path) == (engine, DIRECT))

    def checks(self) -> list[Check]:
        hops = [
            (
                f"kvgate against direct, {run.engine_name}",
                MIN_FRACTION_OF_DIRECT,
                run,
                self.direct(run.engine),
            )
            for run in self.paths
            if run.path == KVGATE
        ]
        fleets = [
            ("four replicas against one", MIN_SPEEDUP_ON_FOUR, run, self.scaling[0])
            for run in self.scaling
            if run.replicas == 4
        ]
        return [_check(*comparison) for comparison in hops + fleets]

    def to_json(self) -> dict[str, Any]:
        document = {"version": 1, "simulated": self.simulated, **asdict(self)}
        for name, runs in (("paths", self.paths), ("scaling", self.scaling)):
            document[name] = [asdict(run) | {"limits": run.limits()} for run in runs]
        document["published"] = {engine: asdict(row) for engine, row in PUBLISHED.items()}
        return document | {"checks": [asdict(check) for check in self.checks()]}


def _check(claim: str, least: float, run: Measurement, baseline: Measurement) -> Check:
    ratio = run.relative_to(baseline)
    # If the baseline was short of CPU, the ratio is too high and proves nothing. If the other run was, the
    # ratio is too low, so it can still prove "met" but not "missed".
    if ratio is None or baseline.failed or baseline.limits():
        verdict = "inconclusive"
    elif run.failed:
        verdict = "missed"
    elif ratio >= least:
        verdict = "met"
    else:
        verdict = "missed" if run.limits() in ([], ["gateway"]) else "inconclusive"
    return Check(claim, least, ratio, verdict)
