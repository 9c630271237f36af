"""The table and the plot of the hop benchmark."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from loadtest.harness.gateways import PEERS

#: Each row's title, the factor to its unit, and the most that kvgate should be of the best peer.
_ROWS = {
    "cpu_2k": ("CPU a request, 2 KB (µs)", 1e6, 0.8),
    "cpu_64k": ("CPU a request, 64 KB (µs)", 1e6, 0.7),
    "cpu_event": ("CPU a streamed event (µs)", 1e6, 1.0),
    "p50": ("Added latency, p50 (µs)", 1e6, 1.0),
    "p99": ("Added latency, p99 (µs)", 1e6, 1.0),
    "memory": ("Resident memory, 2 KB load (MiB)", 2**-20, 0.6),
    "memory_64k": ("Resident memory, 64 KB load (MiB)", 2**-20, 0.6),
}
_NAMES = {"uvicorn": "`create_app()` under uvicorn"}


def write_report(results: dict[str, Any], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hop.json").write_text(json.dumps(results, indent=1))
    medians = {
        row: {name: statistics.median(values) * factor for name, values in results["rows"][row].items()}
        for row, (_, factor, _) in _ROWS.items()
    }
    names = list(medians["cpu_2k"])
    lines = [["", *(_NAMES.get(name, name) for name in names), "kvgate / best peer", "Target"]]
    lines.append(["---"] + ["--:"] * (len(names) + 2))
    for row, (title, _, target) in _ROWS.items():
        ratio = medians[row]["kvgate"] / min(medians[row][name] for name in names if name in PEERS)
        figures = [f"{medians[row][name]:,.{int(row == 'cpu_event')}f}" for name in names]
        lines.append(
            [title, *figures, f"{ratio:.2f}x", f"{target}x, {'met' if ratio <= target else 'missed'}"]
        )
    held = results["held_streams"]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        f"\n\nMedians of {results['rounds']} rounds. Latency at {results['latency_rate']:,.0f} requests/s.\n"
        f"kvgate held {held['open']:,} streams at once, at {held['bytes_a_stream'] / 1024:.0f} KiB each.\n"
    )
    (folder / "hop.md").write_text(text)
    _plot(medians, [name for name in names if name != "uvicorn"], folder / "hop.png")
    return text


def _plot(medians: dict[str, dict[str, float]], names: list[str], path: Path) -> None:
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    colours = ["#0072b2" if name == "kvgate" else "#999999" for name in names]
    for axes, row in zip(figure.subplots(1, 3, sharey=True), list(_ROWS)[:3], strict=True):
        axes.bar_label(
            axes.barh(names, [medians[row][name] for name in names], color=colours), fmt="%.0f", padding=2
        )
        axes.set_title(_ROWS[row][0], fontsize=10)
        axes.yaxis.set_inverted(True)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
