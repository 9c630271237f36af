"""The text, tables and plots of each section of the report."""

from dataclasses import dataclass, field

from loadtest.bench.l4 import plots
from loadtest.bench.l4.results import BUSY_MACHINE_PERCENT, Measurement, Results
from loadtest.harness.host import SATURATED_CPU_PERCENT
from loadtest.harness.tables import Row, figure
from loadtest.scenario.l4_workload import (
    MAX_OUTPUT_TOKENS,
    MAX_PROMPT_TOKENS,
    MIN_OUTPUT_TOKENS,
    MIN_PROMPT_TOKENS,
    PAYLOADS,
    PUBLISHED,
    PUBLISHED_SECONDS,
    PUBLISHED_USERS,
)


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: list[str]
    rows: list[Row] = field(default_factory=list)
    #: PNG images, by file name.
    plots: dict[str, bytes] = field(default_factory=dict)


def sections(results: Results) -> list[Section]:
    return [make(results) for make in (_method, _checks, _paths, _scaling, _cpu, _original)]


def _titled(title: str, results: Results) -> str:
    return f"{title} (simulated)" if results.simulated else title


def _method(results: Results) -> Section:
    users = results.paths[0].users
    if results.simulated:
        replicas = (
            "The replicas are simulated, and no GPU was used. The calibration is an input, not a result: "
            "their timing is set to give the published rates, so the direct rows say nothing about vLLM or "
            "SGLang. Locust, the proxy and kvgate are real, and what they add is measured."
        )
    else:
        replicas = f"Measured on {results.model}, served at {', '.join(results.urls)}."
    payloads = (
        f"The payloads are ours, since the original's were not published: {len(PAYLOADS)} seeded prompts of "
        f"{MIN_PROMPT_TOKENS} to {MAX_PROMPT_TOKENS} tokens, cached on each replica beforehand, with replies "
        f"of {MIN_OUTPUT_TOKENS} to {MAX_OUTPUT_TOKENS} tokens."
    )
    load = f"Each run has {users} closed-loop users a replica on /v1/completions for {results.seconds} s."
    if (users, results.seconds) != (PUBLISHED_USERS, PUBLISHED_SECONDS):
        load += f" That is not the original's load, of {PUBLISHED_USERS} users for {PUBLISHED_SECONDS} s."
    if results.seconds < PUBLISHED_SECONDS:
        load += " A short run reads low: users take time to start, and their last requests do not count."
    return Section("Method", [replicas, payloads, load, f"Machine: {results.machine}."])


def _checks(results: Results) -> Section:
    checks = results.checks()
    rows = [
        {
            "Requests/s": check.claim,
            "Expected": f"{check.least:g}x or more",
            "Measured": figure("{:.3f}x", check.measured),
            "Verdict": check.verdict,
        }
        for check in checks
    ]
    notes = []
    if any(check.verdict == "inconclusive" for check in checks):
        notes = ["Inconclusive means that a run compared was short of CPU, or that the baseline failed."]
    return Section(_titled("Checks", results), notes, rows)


def _figures(run: Measurement) -> Row:
    latency = run.latency_s or {}
    return {
        "Requests": f"{run.requests:,}",
        "Requests/s": f"{run.requests_per_second:,.2f}",
        "Mean latency": figure("{:.4f} s", latency.get("mean")),
        "p99": figure("{:.2f} s", latency.get("p99")),
        "Failures": f"{run.failures:,}",
    }


def _limits(runs: dict[str, Measurement]) -> list[str]:
    meanings = {
        "load generator": "The load generator was the limit, so these figures understate the servers",
        "machine": "The machine was the limit, with no CPU to spare, so these figures are unreliable",
        "gateway": "The gateway used a whole core, and was probably the limit",
    }
    limited = {limit: [name for name, run in runs.items() if limit in run.limits()] for limit in meanings}
    notes = [f"{meanings[limit]}: {'; '.join(names)}." for limit, names in limited.items() if names]
    if not limited["load generator"] and not limited["machine"]:
        notes.append("Neither the load generator nor the machine was the limit in these runs.")
    return notes


def _named_paths(results: Results) -> dict[str, Measurement]:
    return {f"{run.engine_name}, {run.path}": run for run in results.paths}


def _named_fleets(results: Results) -> dict[str, Measurement]:
    return {f"Scaling, {run.replicas} x {run.engine_name}": run for run in results.scaling}


def _paths(results: Results) -> Section:
    rows = [
        {"Engine": run.engine_name, "Path": run.path}
        | _figures(run)
        | {"Of direct": figure("{:.1%}", run.relative_to(results.direct(run.engine)))}
        for run in results.paths
    ]
    proxy = "The plain proxy is one FastAPI process that forwards with one shared httpx client."
    notes = [proxy, *_limits(_named_paths(results))]
    return Section(_titled("One replica", results), notes, rows, {"l4-paths.png": plots.paths(results)})


def _scaling(results: Results) -> Section:
    rows = [
        {"Replicas": str(run.replicas), "Users": f"{run.users:,}"}
        | _figures(run)
        | {"Speed-up": figure("{:.2f}x", run.relative_to(results.scaling[0]))}
        for run in results.scaling
    ]
    notes = [f"{results.scaling[0].engine_name} replicas behind one kvgate with its default settings."]
    if results.slowdown != 1:
        notes.append(
            f"These replicas are slowed: each step takes {results.slowdown:g} times as long as calibrated, "
            "so that one machine can run them, kvgate and the load generator. The speed-up shows how evenly "
            "kvgate spreads the load, and not that it carries this many L4s at full speed."
        )
    notes += _limits(_named_fleets(results))
    return Section(_titled("Scaling", results), notes, rows, {"l4-scaling.png": plots.scaling(results)})


def _cpu(results: Results) -> Section:
    def row(name: str, run: Measurement) -> Row:
        cpu = run.cpu_percent
        cost = 1e4 * cpu.gateway / run.requests_per_second if cpu.gateway and run.requests else None
        return {
            "Run": name,
            "Load generator": " ".join(f"{each:.0f}%" for each in cpu.generator),
            "Gateway": figure("{:.0f}%", cpu.gateway),
            "Gateway, a request": figure("{:,.0f} µs", cost),
            "Each replica": " ".join(figure("{:.0f}%", each) for each in cpu.replicas),
            "Machine": figure("{:.0f}%", cpu.machine),
        }

    notes = [
        "Percentages are of one core. The machine's is of all its cores, and includes other programs. "
        f"A process counts as the limit from {SATURATED_CPU_PERCENT}%, "
        f"the machine from {BUSY_MACHINE_PERCENT}%.",
        "A replica's CPU is the simulator's own, and cannot be compared with the published host CPU."
        if results.simulated
        else "A replica's CPU includes its child processes, and is known only if it is on this machine.",
    ]
    rows = [row(name, run) for name, run in (_named_paths(results) | _named_fleets(results)).items()]
    return Section(_titled("CPU", results), notes, rows, {"l4-cpu.png": plots.cpu(results)})


def _original(results: Results) -> Section:
    rows = {
        engine: {
            "Engine": row.name,
            "Requests": f"{row.requests:,}",
            "Requests/s": f"{row.requests_per_second:.2f}",
            "Mean latency": f"{row.mean_latency_s:.4f} s",
            "Host CPU": f"{row.host_cpu_percent:.0f}%",
        }
        for engine, row in PUBLISHED.items()
    }
    for timing in results.calibration:
        step = f"{timing.step_ms:g} ms + {timing.sequence_us:g} µs a sequence"
        rows[timing.engine]["Simulated step"] = f"{step} + {timing.prefill_us:g} µs a prefilled token"
        rate = results.direct(timing.engine).requests_per_second
        error = rate / PUBLISHED[timing.engine].requests_per_second - 1
        rows[timing.engine]["Calibration error"] = f"{error:+.1%}"
    source = "From vllm-project/vllm#37730: Qwen2.5-0.5B on one NVIDIA L4, with other payloads than ours."
    return Section("The published figures", [source], list(rows.values()))
