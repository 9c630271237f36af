"""The L4 benchmark's command, and what its report concludes from given figures."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from scenario_tools import ROOT, fast_replica

from loadtest.bench.l4 import report
from loadtest.bench.l4.benchmark import Benchmark
from loadtest.bench.l4.calibration import calibrated
from loadtest.bench.l4.cpu import Samples
from loadtest.bench.l4.results import DIRECT, KVGATE, PROXY, Cpu, Measurement, Results
from loadtest.scenario.endpoint import discover


def l4(folder, *flags):
    command = [sys.executable, "-m", "loadtest.l4", "--out", folder, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


def run(path, rate, replicas=1, generator=20, machine=50, failures=0):
    cpu = Cpu([generator], None if path == DIRECT else 10, [5] * replicas, machine)
    latency = {"mean": 0.4, "p99": 0.7} if rate else None
    return Measurement("vllm", path, replicas, 150 * replicas, rate * 45, failures, rate, latency, cpu)


def results(paths, scaling):
    paths = [*paths, replace(run(DIRECT, 150), engine="sglang")]
    timings = [calibrated("vllm"), calibrated("sglang")]
    return Results("2 cores", "sim-model", 45, [], timings, 4, paths, scaling)


def test_the_command_measures_a_given_replica_and_writes_its_report(tmp_path):
    with fast_replica("vllm") as replica:
        done = l4(tmp_path, "--seconds", "1", "--users", "4", "--urls", f"{replica.url}/v1")
    assert done.returncode == 0, done.stderr
    document = json.loads((tmp_path / "l4.json").read_text())
    assert (document["version"], document["simulated"]) == (1, False)
    runs = document["paths"] + document["scaling"]
    expected = [(DIRECT, 4), (PROXY, 4), (KVGATE, 4), (KVGATE, 4)]
    assert [(each["path"], each["users"]) for each in runs] == expected
    for each in runs:
        cpu = each["cpu_percent"]
        assert (each["requests"] > 0, each["failures"]) == (True, 0)
        assert (cpu["gateway"] is None) == (each["path"] == DIRECT)
        assert [percent >= 0 for percent in cpu["replicas"]] == [True] * each["replicas"]
    assert (tmp_path / "l4.md").read_text() in done.stdout
    assert len(list(tmp_path.glob("*.png"))) == 3
    page = (tmp_path / "l4.html").read_text()
    assert page.count("src=") == page.count('src="data:image/png') == 3
    assert "The payloads are ours" in page


def test_simulated_replicas_are_started_for_each_engine_and_fleet(monkeypatch):
    asked = []

    def measure(path, fleet, users_each, seconds):
        asked.append((discover(fleet[-1].url).engine, path, len(fleet)))
        return run(path, 100, len(fleet))

    monkeypatch.setattr("loadtest.bench.l4.benchmark.measure", measure)
    measured = Benchmark(users_each=150, seconds=1).on_simulated(replicas=3, slowdown=2)
    paths = [(engine, path, 1) for engine in ("vllm", "sglang") for path in (DIRECT, PROXY, KVGATE)]
    assert asked == [*paths, ("vllm", KVGATE, 1), ("vllm", KVGATE, 2), ("vllm", KVGATE, 3)]
    assert measured.simulated


def test_the_vllm_calibration_agrees_with_an_independent_measurement_of_an_l4():
    timing = calibrated("vllm")
    assert timing.sequence_us == pytest.approx(65, rel=0.1)
    assert calibrated("vllm", 4).sequence_us == pytest.approx(4 * timing.sequence_us, rel=0.001)


@pytest.mark.parametrize(
    ("one", "four", "verdict"),
    [
        pytest.param(run(KVGATE, 100), run(KVGATE, 380, 4), "met", id="just-enough"),
        pytest.param(run(KVGATE, 100), run(KVGATE, 379, 4), "missed", id="just-short"),
        pytest.param(run(KVGATE, 100), run(KVGATE, 400, 4, failures=1), "missed", id="failures"),
        pytest.param(run(KVGATE, 100), run(KVGATE, 300, 4, generator=99), "inconclusive", id="generator"),
        pytest.param(run(KVGATE, 50, machine=99), run(KVGATE, 300, 4), "inconclusive", id="slow-baseline"),
        pytest.param(run(KVGATE, 0), run(KVGATE, 300, 4), "inconclusive", id="no-baseline"),
    ],
)
def test_a_check_is_met_only_against_a_sound_baseline(one, four, verdict):
    checks = results([run(DIRECT, 100), run(KVGATE, 97)], [one, four]).checks()
    assert [check.verdict for check in checks] == ["missed", verdict]


def test_the_report_gives_its_caveats(tmp_path):
    paths = [run(DIRECT, 360), run(PROXY, 0, machine=100), run(KVGATE, 359)]
    report.write(results(paths, [run(KVGATE, 90), run(KVGATE, 500, 8, generator=97)]), tmp_path)
    page = (tmp_path / "l4.html").read_text()
    for caveat in [
        "The calibration is an input, not a result",
        "Scaling (simulated)",
        "each step takes 4 times as long",
        "The load generator was the limit, so these figures understate the servers: Scaling, 8 x vLLM.",
        "unreliable: vLLM, FastAPI + httpx.",
    ]:
        assert caveat in page
    assert "Neither the load generator" not in page


def test_cpu_is_taken_over_the_load_alone(monkeypatch):
    used = iter([0, 9, 9.5, 10, 19])
    samples = Samples({"server": lambda: next(used), "remote": lambda: None})
    for moment in range(5):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda moment=moment: moment)
            samples.take()
    assert samples.percent("server", 1.5, 3) == pytest.approx(50)
    assert samples.percent("remote", 1.5, 3) is None


@pytest.mark.parametrize(
    ("flags", "message"), [("--seconds 0", "from 1 up"), ("--urls replica", "not a server's address")]
)
def test_bad_input_gets_a_clear_error(flags, message, tmp_path):
    done = l4(tmp_path, *flags.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
