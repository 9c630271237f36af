"""A plan as text for a terminal, and as JSON."""

import textwrap
from typing import Any

from kvgate._plan.engines.rules import Version
from kvgate._plan.models.layers import Attention, Latent, Layer
from kvgate._plan.planner import Plan
from kvgate._plan.remedies import Remedy, remedies, shortfall
from kvgate._plan.units import GIB, gib

_WIDTH = 80
_JSON_VERSION = 1


def dotted(version: Version) -> str:
    return ".".join(map(str, version if version[2] else version[:2]))


def as_json(plan: Plan) -> dict[str, Any]:
    deployment, problem = plan.deployment, plan.problem
    sized = plan.kv is not None
    memory = _memory(plan)
    estimated = [key for key, _, _, mark in memory if mark == "estimated"]
    if not plan.pool.exact:
        estimated.append("kv_gib_per_request")
    if sized and not plan.is_exact:
        estimated += ["kv_tokens", "max_concurrency", "longest_context"]
    return {
        "version": _JSON_VERSION,
        "max_model_len": deployment.context,
        "memory_gib": {key: round(size / GIB, 3) for key, _, size, _ in memory},
        "kv_bytes_per_token": deployment.model.token_bytes(deployment.tp, deployment.element),
        "kv_gib_per_request": round(plan.pool.request_bytes / GIB, 4),
        "kv_tokens": plan.pool.tokens if sized else None,
        "max_concurrency": round(plan.pool.concurrency, 2) if sized else None,
        "longest_context": plan.longest_context if sized else None,
        "estimated": estimated,
        "fits": problem is None if sized else None,
        "problem": problem and {"kind": problem.kind, "message": problem.message},
        "remedies": [
            {
                "change": remedy.change,
                "flags": " ".join(remedy.flags),
                "fits": remedy.fits,
                "kv_tokens": remedy.plan.pool.tokens,
                "max_concurrency": round(remedy.plan.pool.concurrency, 2),
            }
            for remedy in remedies(plan)
        ],
        "launch": " ".join(deployment.rules.launch(plan.split)) if sized and not problem else None,
        "notes": _notes(plan),
    }


def as_text(plan: Plan) -> str:
    sections = [_heading(plan), _memory_table(plan), _capacity(plan), _contexts(plan), *_verdict(plan)]
    sections.append([line for note in _notes(plan) for line in wrap(f"Note: {note}", hanging="      ")])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def wrap(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _row(label: str, value: str, remark: str) -> str:
    return f"  {label:<27}{value:>13}  {remark}".rstrip()


def _heading(plan: Plan) -> list[str]:
    deployment, rules = plan.deployment, plan.deployment.rules
    where = f" on {deployment.tp} x {deployment.gpu.name}" if deployment.gpu else ""
    if deployment.gpu is None and deployment.tp > 1:
        where = f" on {deployment.tp} GPUs"
    kv = "FP8" if deployment.element == 1 else "16-bit"
    return [
        *wrap(f"{deployment.model.name}{where}, {rules.name} {dotted(deployment.version)}, {kv} KV"),
        *(f"  {count} layers: {_describe(layer)}" for layer, count in deployment.model.layers.items()),
    ]


def _describe(layer: Layer) -> str:
    if isinstance(layer, Latent):
        return f"{'sparse ' if layer.index_dim else ''}latent (MLA, {layer.rank} + {layer.rope_dim} wide)"
    if not isinstance(layer, Attention):
        return "linear"
    shape = f"{layer.kv_heads} KV head{'s' if layer.kv_heads > 1 else ''} x {layer.head_dim}"
    if layer.window is None:
        return f"full ({shape})"
    return f"{'chunked' if layer.chunked else 'sliding'} ({shape}, window {layer.window:,})"


def _memory(plan: Plan) -> list[tuple[str, str, int, str]]:
    """Rows of JSON key, label, bytes, and how the figure is known."""
    deployment, split = plan.deployment, plan.split

    def mark(given: object) -> str:
        return "estimated" if given is None else "given"

    cache = [("kv_cache", "KV cache", plan.kv, mark(deployment.kv))] if plan.kv is not None else []
    if split is None or deployment.gpu is None:
        return cache
    return [
        ("weights", "Weights", split.weights, mark(deployment.weights)),
        ("activations", "Activations", split.activations, "estimated"),
        ("cuda_graphs", "CUDA graphs", split.graphs, mark(deployment.graphs)),
        ("runtime", "Runtime (CUDA, NCCL)", split.runtime, "estimated"),
        *cache,
        ("slack", "Slack", split.slack, "estimated"),
        ("total", "Total", split.total, "estimated" if deployment.gpu.listed else "given"),
    ]


def _memory_table(plan: Plan) -> list[str]:
    rows = []
    for key, label, size, mark in _memory(plan):
        share = size / plan.split.total if plan.split and key != "total" else 0
        rows.append(_row(label, gib(size), f"{mark:<11}{'#' * round(24 * min(1, share))}"))
    return ["Memory of each GPU", *rows] if rows else []


def _capacity(plan: Plan) -> list[str]:
    deployment, pool, model = plan.deployment, plan.pool, plan.deployment.model
    token = model.token_bytes(deployment.tp, deployment.element)
    rows = [
        "KV cache, on each GPU" if deployment.tp > 1 else "KV cache",
        _row("Bytes a token", f"{token:,}", "exact"),
    ]
    if model.window:
        past = model.token_bytes(deployment.tp, deployment.element, past_window=True)
        rows.append(_row("  past the window", f"{past:,}", "exact"))
    mark = "exact" if pool.exact else "estimated"
    if deployment.tp > 1:
        mark += f"; {gib(pool.request_bytes * deployment.tp)} over {deployment.tp} GPUs"
    rows.append(_row(f"A request of {deployment.context:,}", gib(pool.request_bytes), mark))
    if not plan.kv:
        return rows
    mark = "exact" if plan.is_exact else "estimated"
    spread = (
        ", {:,} to {:,}".format(*(_three_digits(n) for n in plan.token_range)) if plan.token_range else ""
    )
    rows += [
        _row("KV tokens", f"{pool.tokens:,}", mark + spread),
        _row(f"Concurrency at {deployment.context:,}", f"{pool.concurrency:,.2f}x", mark),
        _row("Longest context that fits", f"{plan.longest_context:,}", mark),
    ]
    if pool.layout and (model.window or model.linear):
        rows += wrap(f"The pool is {pool.layout}.", "  ")
    return rows


def _three_digits(count: int) -> int:
    return round(count, min(0, 3 - len(str(count))))


def _contexts(plan: Plan) -> list[str]:
    """Concurrency at the contexts on either side of the one asked for, or of the longest that fits."""
    longest = plan.longest_context if plan.kv else 0
    middle = min(plan.deployment.context, longest)
    powers = [1 << exponent for exponent in range(10, longest.bit_length())]
    contexts = [n for n in powers if n <= middle][-3:] + [n for n in powers if n > middle][:2]
    if len(contexts) < 2:
        return []
    return [
        "  Context    " + "".join(f"{context:>13,}" for context in contexts),
        "  Concurrency" + "".join(f"{plan.concurrency_at(context):>12,.2f}x" for context in contexts),
    ]


def _verdict(plan: Plan) -> list[list[str]]:
    if plan.kv is None:
        return [["Give --gpu or --kv-memory-gib to see how many requests fit."]]
    if plan.problem is None:
        return [["It fits. Launch with:", *_command(plan)]]
    sections = [wrap(f"It does not fit. {plan.problem.message}")]
    options = remedies(plan)
    if options:
        listed = [line for rank, remedy in enumerate(options, 1) for line in _remedy(rank, remedy)]
        sections.append(["What would help, from the cheapest change that is enough:", *listed])
    if not (options and options[0].fits):
        sections.append(["No change that kvgate tried is enough. It needs more GPU memory."])
    elif options[0].flags_suffice:
        sections.append(["Launch with the first:", *_command(options[0].plan)])
    return sections


def _remedy(rank: int, remedy: Remedy) -> list[str]:
    plan = remedy.plan
    if remedy.fits:
        effect = (
            f"Fits: {gib(plan.kv or 0)} of KV, {plan.pool.tokens:,} tokens, "
            f"{plan.pool.concurrency:,.2f}x at {plan.deployment.context:,}."
        )
    else:
        effect = f"Not enough alone: still {gib(max(shortfall(plan), GIB / 100))} short on each GPU."
    title = (
        remedy.change[0].upper() + remedy.change[1:] + (f": {' '.join(remedy.flags)}" if remedy.flags else "")
    )
    return [*wrap(f"{rank}. {title}", "  ", "     "), *wrap(effect, "     ")]


def _command(plan: Plan) -> list[str]:
    first, *pieces = plan.deployment.rules.launch(plan.split)
    lines = [f"  {first}"]
    for piece in pieces:
        if len(f"{lines[-1]} {piece} \\") > _WIDTH:
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {piece}"
    return lines


def _notes(plan: Plan) -> list[str]:
    deployment, rules, split = plan.deployment, plan.deployment.rules, plan.split
    limit = deployment.model.context_limit
    notes = []
    if limit and deployment.context > limit:
        notes.append(f"The model's own limit is {limit:,} tokens; engines refuse more unless overridden.")
    if deployment.version[:2] > rules.newest[:2]:
        notes.append(
            f"These are the rules of {rules.name} {dotted(rules.newest)}, the newest that kvgate knows."
        )
    if deployment.gpu and split is None:
        notes.append("The weights or the model's dimensions are unknown, so the GPU's memory is not divided.")
    if split and deployment.weights is None and deployment.model.file_bytes is None:
        notes.append("No weight files were found, so the weights are counted from config.json.")
    if split and plan.problem is None and split.slack < GIB // 4:
        notes.append("The slack is smaller than the error in the estimates, so start-up may still fail.")
    return notes + (rules.notes() if plan.kv else [])
