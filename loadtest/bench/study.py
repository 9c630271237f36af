"""The scheduler on the virtual clock: its curves, that it does no harm, and what each mechanism earns.

`make study` runs this. Every figure is simulated.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

from kvgate._core import replay_virtual
from kvgate._core_types.config import SchedulerConfig
from kvgate._core_types.simulation import ReplayConfig, Report, SimConfig
from matplotlib.figure import Figure

from loadtest.bench.workloads import KNEES, markdown, measured, workloads

TARGET: SchedulerConfig = {"ttft_targets": {"default": 1}}
ROUND_ROBIN: SchedulerConfig = {"policy": "round_robin", "admission": "off"}

HARMLESS: dict[str, ReplayConfig] = {
    "Reasoning, outputs of 2,000 to 30,000": {"workload": "reasoning"},
    "The same, not streamed": {"workload": "reasoning", "stream": False},
    "Reasoning limits, short outputs": {"workload": "reasoning-short"},
    "The same, 4 tokens an event, reasoning deltas": {
        "workload": "reasoning-short",
        "tokens_per_event": 4,
        "delta": "reasoning",
        "rate": 40,
    },
    "The same, tool-call deltas": {"workload": "reasoning-short", "delta": "tool_call", "rate": 40},
    "A batch of 5,000 at once": {"workload": "batch"},
    "Embeddings": {"workload": "embeddings"},
    "Unique prompts, million-token pools": {"workload": "unique"},
    "The same, at 2.5x the rate": {"workload": "unique", "rate": 30},
    "32 slots on a huge pool": {"workload": "slots"},
    "The same, at 2x the rate": {"workload": "slots", "rate": 56},
    "50 adapters on 4 slots": {"workload": "lora"},
    "The same, at 4x the rate": {"workload": "lora", "rate": 40},
    "Agents of 50,000 to 150,000 tokens": {"workload": "long-agents"},
}


def on_time(report: Report) -> float:
    return 100 * measured(report["overall"]["on_time"])


#: Each mechanism, on traffic that it is there for: the traffic, the settings, what is measured and how.
ABLATIONS: dict[str, tuple[ReplayConfig, SchedulerConfig, str, Callable[[Report], float]]] = {
    "learned_lengths": ({"workload": "pools", "rate": 23.8}, {}, "% on time", on_time),
    "learned_speeds": (
        {"workload": "unique", "rate": 14, "speeds": [1 / 3, 3, 1, 1]},
        {},
        "% on time, mixed speeds",
        on_time,
    ),
    "backlog_gate": (
        {"workload": "tenants", "fleet": [SimConfig(kv_tokens=1_000_000)] * 4},
        {},
        "the light tenant's TTFT p99 in s, huge pools",
        lambda r: measured(r["by_tenant"]["light"]["ttft"])["p99"],
    ),
    "pacing": ({"workload": "unique", "rate": 30}, TARGET, "% on time", on_time),
    "cheap_first": ({"workload": "agents", "rate": 80}, TARGET, "% on time", on_time),
    "look_ahead": ({"workload": "documents", "rate": 116}, {}, "% on time", on_time),
    "claims": (
        {"workload": "pools", "rate": 32},
        {},
        "longest TTFT in s",
        lambda r: measured(r["overall"]["ttft"])["max"],
    ),
    "wait_for_warm": ({"workload": "documents", "rate": 116}, {}, "% on time", on_time),
    "spread_popular": (
        {"workload": "agents", "rate": 30, "fleet": [SimConfig(kv_tokens=400_000)] * 8},
        {},
        "median token gap in ms, 8 large pools",
        lambda r: 1e3 * measured(r["overall"]["token_gap"])["p50"],
    ),
    "adapter_affinity": ({"workload": "lora", "rate": 25}, {}, "% on time", on_time),
    "fairness": (
        {"workload": "tenants"},
        {},
        "% of the light tenant on time",
        lambda r: 100 * measured(r["by_tenant"]["light"]["on_time"]),
    ),
    "engine_feedback": (
        {"workload": "pools", "rate": 19, "bypass_every": 8},
        {},
        "% on time, an eighth bypassing",
        on_time,
    ),
}


def harm_table() -> str:
    def compare(replay: ReplayConfig) -> str:
        ours, theirs = replay_virtual(replay, {}), replay_virtual(replay, ROUND_ROBIN)
        # With the same requests completed, tokens a second go by the time taken, for embeddings too.
        lost = theirs["overall"]["completed"] - ours["overall"]["completed"]
        return f"{lost} fewer completed" if lost > 0 else f"{theirs['elapsed'] / ours['elapsed']:.1%}"

    lines = [
        [name, *(compare(replay | {"engine": e}) for e in ("vllm", "sglang"))]
        for name, replay in HARMLESS.items()
    ]
    return markdown(["Tokens/s against round robin", "vLLM", "SGLang"], lines)


def ablation_table() -> str:
    lines = []
    for mechanism, (replay, settings, what, measure) in ABLATIONS.items():
        figures = [
            statistics.mean(
                measure(replay_virtual(replay | {"seed": seed}, settings | {"without": off}))
                for seed in range(3)
            )
            for off in ([], [mechanism])
        ]
        traffic = replay["workload"] + (f" at {replay['rate']:g}/s" if "rate" in replay else "")
        lines.append([mechanism.replace("_", " ").capitalize(), traffic + ", target" * bool(settings), what])
        lines[-1] += [f"{figure:.1f}" for figure in figures]
    return markdown(["Mechanism", "Traffic", "Measure", "With", "Without"], lines)


def plot_curves(replays: dict[str, ReplayConfig], path: Path) -> None:
    figure, loads = Figure(figsize=(11, 2.9), layout="constrained"), [0.3, 0.6, 0.8, 1, 1.25, 1.5, 1.75, 2]
    gateways: dict[str, SchedulerConfig] = {
        "kvgate, 1 s target": TARGET,
        "kvgate, no flags": {},
        "prefix routing, no admission": {"admission": "off"},
    }
    for axes, (name, replay) in zip(
        figure.subplots(1, len(replays), sharey=True), replays.items(), strict=True
    ):
        for label, settings in (gateways | {"round robin": ROUND_ROBIN}).items():
            rates = [KNEES[name] * load for load in loads]
            axes.plot(
                rates,
                [on_time(replay_virtual(replay | {"rate": r}, settings)) for r in rates],
                marker=".",
                label=label,
            )
        axes.axvline(KNEES[name], color="#999999", linestyle=":", label="the best peer's knee")
        axes.set(title=name, xlabel="requests/s")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("% on time (simulated)", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="Mooncake's conversation trace; without it that workload is left out")
    parser.add_argument("--out", type=Path, default=Path("results/study"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    plot_curves(workloads(args.trace), args.out / "curves.png")
    text = f"{harm_table()}\n{ablation_table()}"
    (args.out / "study.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
