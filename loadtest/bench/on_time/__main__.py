"""The share of requests on time through kvgate and through its peers, over HTTP, on simulated replicas.

`make on-time` runs this. The search for the peers' knees and best limits is kept, and is done only once.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgate._core_types.simulation import ReplayConfig
from kvgate._support.process import raise_file_limit

from loadtest.bench.on_time.peer_search import best_limits, knee
from loadtest.bench.on_time.trial import Journal, Trial
from loadtest.bench.workloads import GUESSED_KNEES, OVERLOADS, markdown, measured, workloads
from loadtest.harness.gateways import PEERS

TARGET = ("--ttft-target", "1")
#: What changes, and by how much the rate changes with it.
VARIANTS: dict[str, tuple[ReplayConfig, float]] = {
    "Another seed": ({"seed": 1}, 1),
    "Replicas 3x slower": ({"speeds": [1 / 3] * 4}, 1 / 4),
    "Replicas 3x faster": ({"speeds": [3] * 4, "duration": 15}, 3),
    "Speeds of 0.5, 1, 1.5 and 1": ({"speeds": [0.5, 1, 1.5, 1]}, 1),
    "SGLang's scheduler": ({"engine": "sglang"}, 1),
    "Not streamed": ({"stream": False}, 1),
    "Outputs triple half way": ({"output_growth": 3}, 0.7),
}
#: Tokens come faster here than two cores can relay.
_TOO_HEAVY = [("Replicas 3x faster", "documents"), ("Replicas 3x faster", "mooncake")]

Row = dict[str, Any]


def plan(search: Journal, name: str, replay: ReplayConfig) -> list[Row]:
    at_knee, rows = knee(search, replay, GUESSED_KNEES[name]), []
    for load, has_target in [(1.0, False), *OVERLOADS[name]]:
        loaded = replay | {"rate": round(at_knee * load, 1)}
        trials = {peer: Trial(peer, loaded) for peer in PEERS}
        trials["kvgate"] = Trial("kvgate", loaded, TARGET if has_target else ())
        if load > 1:
            trials["limited"] = max(
                (best_limits(search, p, loaded, at_knee) for p in PEERS), key=search.on_time
            )
        rows.append({"workload": name, "load": load, "rate": loaded["rate"], "trials": trials})
    return rows


def vary(row: Row, variant: str) -> Row:
    changes, factor = VARIANTS[variant]
    trials = {name: row["trials"][name] for name in ("kvgate", "limited")}
    replay = trials["kvgate"].replay | changes | {"rate": round(row["rate"] * factor, 1)}
    return row | {
        "variant": variant,
        "trials": {name: replace(t, replay=replay) for name, t in trials.items()},
    }


def main_table(rows: list[Row], journal: Journal) -> str:
    lines = []
    for row in rows:
        reports = {name: journal.report(trial) for name, trial in row["trials"].items()}
        share = {name: f"{report['overall']['on_time']:.0%}" for name, report in reports.items()}
        best = max(PEERS, key=lambda peer: measured(reports[peer]["overall"]["on_time"]))
        limited = row["trials"].get("limited")
        sizes = [
            f"{size['on_time']:.0%}" for size in reports["kvgate"]["by_prompt_size"] if size["sent"] >= 20
        ]
        lines.append([
            f"{row['workload']}, {row['load']:g}x ({row['rate']:g}/s)",
            "target" if row["trials"]["kvgate"].flags else "none",
            share["kvgate"],
            *(share[peer] for peer in PEERS),
            f"{share['limited']} ({limited.gateway}, {'/'.join(limited.flags[1:6:2])})" if limited else "",
            ", ".join(sizes),
            " / ".join(str(reports[name]["overall"]["preemptions"]) for name in ("kvgate", best)),
        ])  # fmt: skip
    heads = ["Workload, load", "Flags", "kvgate", *PEERS, "Best limited peer (cap/rate/queue)"]
    return markdown([*heads, "kvgate, short to long prompts", "Preemptions, kvgate / best peer"], lines)


def variant_table(rows: list[Row], journal: Journal, names: list[str]) -> str:
    cells = {
        (row["variant"], row["workload"]): " / ".join(
            f"{journal.on_time(t):.0%}" for t in row["trials"].values()
        )
        for row in rows
    }
    lines = [[variant, *(cells.get((variant, name), "not run") for name in names)] for variant in VARIANTS]
    return markdown(["kvgate / limited peer", *names], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="Mooncake's conversation trace; without it that workload is left out")
    parser.add_argument("--at-once", type=int, default=3, help="trials to run side by side (default: 3)")
    parser.add_argument("--out", type=Path, default=Path("results/on-time"))
    args = parser.parse_args()
    raise_file_limit()
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "trials.jsonl").unlink(missing_ok=True)
    search, journal = (Journal(args.out / f"{name}.jsonl", args.at_once) for name in ("search", "trials"))
    replays = workloads(args.trace)
    with ThreadPoolExecutor(args.at_once) as pool:
        plans = list(pool.map(lambda name: plan(search, name, replays[name]), replays))
        rows = [row for each in plans for row in each]
        varied = [
            vary(each[-1], v)
            for v in VARIANTS
            for each in plans
            if (v, each[0]["workload"]) not in _TOO_HEAVY
        ]
        list(pool.map(journal.report, [trial for row in rows + varied for trial in row["trials"].values()]))
    text = f"{main_table(rows, journal)}\n{variant_table(varied, journal, list(replays))}"
    (args.out / "on-time.md").write_text(text)
    (args.out / "knees.json").write_text(json.dumps({each[0]["workload"]: each[0]["rate"] for each in plans}))
    print(text)


if __name__ == "__main__":
    main()
