"""The report's plots, as PNG."""

import io
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtest.bench.l4.results import DIRECT, KVGATE, PROXY, Measurement, Results
from loadtest.scenario.l4_workload import PUBLISHED

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_GREY, _ORANGE, _BLUE, _GREEN = "#8c8c8c", "#e69f00", "#0072b2", "#009e73"
_PATH_COLOURS = {DIRECT: _GREY, PROXY: _ORANGE, KVGATE: _BLUE}


def paths(results: Results) -> bytes:
    runs = results.paths
    figure, axes = _start(results, "One replica, by path", 1.3 + 0.36 * len(runs))
    bars = axes.barh(
        [f"{run.engine_name}, {run.path}" for run in runs],
        [run.requests_per_second for run in runs],
        color=[_PATH_COLOURS[run.path] for run in runs],
    )
    # Clear of the mark for the published rate, which is at about the end of a bar.
    axes.bar_label(bars, [_rate(run) for run in runs], padding=24 if results.simulated else 6)
    if results.simulated:
        rows = [row for row, run in enumerate(runs) if run.path == DIRECT]
        rates = [PUBLISHED[runs[row].engine].requests_per_second for row in rows]
        axes.plot(rates, rows, "kD", markersize=5, label="published rate, an input")
        axes.legend(loc="lower right", frameon=False, handletextpad=0)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Requests/s")
    return _finish(figure, runs)


def scaling(results: Results) -> bytes:
    runs = results.scaling
    slowed = f", each slowed {results.slowdown:g}x" if results.slowdown != 1 else ""
    figure, axes = _start(results, f"Replicas behind kvgate{slowed}", 3.8)
    sizes, rates = [run.replicas for run in runs], [run.requests_per_second for run in runs]
    axes.plot(sizes, [size * rates[0] for size in sizes], "--", color=_GREY, label="linear")
    axes.plot(sizes, rates, "o-", color=_BLUE, label="kvgate")
    for run, point in zip(runs, zip(sizes, rates, strict=True), strict=True):
        axes.annotate(_rate(run), point, xytext=(7, -11), textcoords="offset points")
    axes.set(xticks=sizes, xlabel=f"Replicas, with {runs[0].users} users each", ylabel="Requests/s")
    axes.margins(x=0.1)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left", frameon=False)
    return _finish(figure, runs)


def cpu(results: Results) -> bytes:
    runs = results.runs
    figure, axes = _start(results, "CPU of each process", 1.5 + 0.48 * len(runs))
    series: list[tuple[str, str, list[list[float | None]]]] = [
        ("load generator", _GREY, [[max(run.cpu_percent.generator)] for run in runs]),
        ("proxy or kvgate", _BLUE, [[run.cpu_percent.gateway] for run in runs]),
        ("a replica", _GREEN, [run.cpu_percent.replicas for run in runs]),
    ]
    for place, (name, colour, values) in enumerate(series):
        known = {row: [each for each in group if each is not None] for row, group in enumerate(values)}
        means = {row + 0.28 * (place - 1): fmean(group) for row, group in known.items() if group}
        if means:
            bars = axes.barh(list(means), list(means.values()), 0.28, color=colour, label=name)
            axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    labels = [f"{run.engine_name}, {run.path}" for run in results.paths]
    labels += [f"Scaling, {run.replicas} x {run.engine_name}" for run in results.scaling]
    axes.set_yticks(range(len(runs)), labels)
    axes.set_ylim(len(runs) - 0.4, -0.6)
    axes.set_xlabel("Percent of one core")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return _finish(figure, [])


def _rate(run: Measurement) -> str:
    return f"{run.requests_per_second:,.0f}{'*' if run.limits() else ''}"


def _start(results: Results, title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.2, height), layout="constrained")
    axes = figure.subplots()
    # In the title, so that the label stays with a plot that is copied elsewhere.
    axes.set_title(f"{title} ({'simulated' if results.simulated else results.model})", loc="left", wrap=True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _finish(figure: Figure, marked: list[Measurement]) -> bytes:
    if limits := sorted({limit for run in marked for limit in run.limits()}):
        figure.supxlabel(f"* Limited by CPU: {', '.join(limits)}", fontsize=9, x=0.99, ha="right")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
