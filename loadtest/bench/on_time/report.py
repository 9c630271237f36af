"""The rows of the benchmark's two tables."""

from loadtest.bench.on_time.comparisons import Comparison, Variant
from loadtest.bench.on_time.trial import Journal
from loadtest.harness.gateways import PEERS
from loadtest.harness.tables import Row

#: A bucket of prompt sizes with fewer requests than this is left out, since its percentage would be noise.
_MIN_BUCKET_REQUESTS = 20


def comparison_row(journal: Journal, comparison: Comparison) -> Row:
    trials = comparison.trials()
    on_time = {name: journal.on_time(trial) for name, trial in trials.items()}
    ours = journal.report(trials["kvgate"])
    best_peer = journal.report(trials[max(PEERS, key=lambda peer: on_time[peer])])
    buckets = [bucket for bucket in ours["by_prompt_size"] if bucket["sent"] >= _MIN_BUCKET_REQUESTS]
    limited = f"{on_time['limited']:.0%} ({comparison.limits})" if comparison.limits else ""
    preemptions = f"{ours['overall']['preemptions']} / {best_peer['overall']['preemptions']}"
    load = f"{comparison.load.knee_multiple:g}x ({comparison.rate:g}/s)"
    return {
        "Workload, load": f"{comparison.workload}, {load}",
        "Flags": "target" if comparison.load.has_ttft_target else "none",
        **{name: f"{on_time[name]:.0%}" for name in ("kvgate", *PEERS)},
        "Best limited peer (cap/rate/queue)": limited,
        "kvgate, short to long prompts": ", ".join(f"{bucket['on_time']:.0%}" for bucket in buckets),
        "Preemptions, kvgate / best peer": preemptions,
    }


def variant_row(journal: Journal, variant: Variant, comparisons: list[Comparison]) -> Row:
    row = {"kvgate / limited peer": variant.title}
    for comparison in comparisons:
        cells = [f"{journal.on_time(trial):.0%}" for trial in comparison.varied_trials(variant)]
        row[comparison.workload] = " / ".join(cells) or "not run"
    return row
