"""One workload through one gateway, over HTTP, on a fresh simulated fleet."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path

from kvgate._core import replay_http
from kvgate._core_types.simulation import ReplayConfig, Report
from kvgate._support.simulation import simulated_fleet

from loadtest.bench.workloads import measured, simulated_endpoint
from loadtest.harness.gateways import gateway


@dataclass(frozen=True)
class Trial:
    """`flags` are the gateway's."""

    gateway: str
    replay: ReplayConfig
    flags: tuple[str, ...] = ()

    def run(self) -> Report:
        with simulated_fleet(self.replay) as urls, gateway(self.gateway, urls, self.flags) as server:
            return replay_http(self.replay, simulated_endpoint(server.url, urls))


class Journal:
    """Runs each trial once, at most `at_once` at a time.

    The reports are kept in a JSONL file, so that a search which takes half an hour can be resumed.
    """

    def __init__(self, path: Path, at_once: int) -> None:
        self._path = path
        self._turns = threading.Semaphore(at_once)
        self._lock = threading.Lock()
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self._reports: dict[str, Report] = {line["trial"]: line["report"] for line in lines}

    def report(self, trial: Trial) -> Report:
        key = json.dumps([trial.gateway, trial.replay, trial.flags], sort_keys=True)
        if key not in self._reports:
            with self._turns:
                report = self._reports[key] = trial.run()
            with self._lock, self._path.open("a") as file:
                print(json.dumps({"trial": key, "report": report}), file=file)
                what = f"{report['workload']} at {trial.replay.get('rate')}/s"
                print(f"{report['overall']['on_time']:4.0%}", what, trial.gateway, *trial.flags, flush=True)
        return self._reports[key]

    def on_time(self, trial: Trial) -> float:
        return measured(self.report(trial)["overall"]["on_time"])
