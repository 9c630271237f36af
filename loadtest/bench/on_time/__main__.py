"""Measures the fraction of requests on time through kvgate and its peers, over HTTP, on simulated replicas.

The search for the peers' knees and best limits is kept in search.jsonl, and a later run reuses it.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvgate._support.process import raise_file_limit

from loadtest.bench.on_time.comparisons import VARIANTS, plan
from loadtest.bench.on_time.report import comparison_row, variant_row
from loadtest.bench.on_time.trial import Journal
from loadtest.bench.workloads import add_trace_flag, workloads
from loadtest.harness.tables import table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.bench.on_time", description=__doc__)
    add_trace_flag(parser)
    parser.add_argument("--at-once", type=int, default=3, help="trials to run side by side (default: 3)")
    parser.add_argument("--out", type=Path, default=Path("results/on-time"))
    args = parser.parse_args()
    raise_file_limit()
    args.out.mkdir(parents=True, exist_ok=True)
    # The reported trials are always run anew. The search's best run of a peer was partly luck.
    (args.out / "trials.jsonl").unlink(missing_ok=True)
    search = Journal(args.out / "search.jsonl", args.at_once)
    journal = Journal(args.out / "trials.jsonl", args.at_once)

    with ThreadPoolExecutor(args.at_once) as threads:
        plans = list(threads.map(lambda workload: plan(search, workload), workloads(args.trace)))
        comparisons = [comparison for each in plans for comparison in each]
        heaviest = [each[-1] for each in plans]
        trials = [trial for comparison in comparisons for trial in comparison.trials().values()]
        for variant in VARIANTS:
            trials += [trial for comparison in heaviest for trial in comparison.varied_trials(variant)]
        list(threads.map(journal.report, trials))

    main_rows = [comparison_row(journal, comparison) for comparison in comparisons]
    variant_rows = [variant_row(journal, variant, heaviest) for variant in VARIANTS]
    text = f"{table(main_rows)}\n\n{table(variant_rows)}\n"
    (args.out / "on-time.md").write_text(text)
    knees = {at_knee.workload: at_knee.rate for at_knee, *_ in plans}
    (args.out / "knees.json").write_text(json.dumps(knees))
    print(text)


if __name__ == "__main__":
    main()
