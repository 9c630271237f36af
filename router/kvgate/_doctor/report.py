"""What doctor prints."""

from kvgate._doctor.findings import Cause, Diagnosis, Finding, Stage
from kvgate._doctor.live.judge import Outcome
from kvgate._doctor.live.requests import Batch
from kvgate._doctor.remedies import RULES, pulls_both_ways, remedies
from kvgate._doctor.setup import Setup
from kvgate._plan.report import wrap

_TITLES = {Stage.SHORT: "1. Short", Stage.LONG: "2. Long", Stage.TOGETHER: "3. Together"}


def announcement(loads: list[list[Batch]], timeout: float) -> list[str]:
    batches = [batch for load in loads for batch in load]
    requests, tokens = sum(batch.requests for batch in batches), sum(batch.tokens for batch in batches)
    return wrap(
        f"Sending {requests:,} requests of about {tokens:,} tokens in all, at most "
        f"{max(batch.requests for batch in batches)} at once and for at most {timeout:g} s a stage. "
        "An engine that is short of memory may crash. Ctrl-C stops."
    )


def heading(source: str, setup: Setup, concurrency: float | None = None) -> list[str]:
    name = RULES[setup.engine].name if setup.engine in RULES else setup.engine
    engine = {"unknown": "an unknown engine", "kvgate": "the gateway"}.get(name, name)
    lines = wrap(
        f"{source}: " + ", ".join(filter(None, [f"{engine} {setup.version or ''}".strip(), setup.model])),
        "",
        "  ",
    )
    facts = [
        setup.kv_tokens and f"KV pool {setup.kv_tokens:,} tokens",
        setup.context and f"context {setup.context:,}",
        setup.memory_fraction and f"memory fraction {setup.memory_fraction:g}",
    ]
    if setup.kv_tokens and setup.context:
        facts[1] = f"{concurrency or setup.kv_tokens / setup.context:.2f}x the context of {setup.context:,}"
    return lines + wrap(", ".join(str(fact) for fact in facts if fact), "  ")


def stage_start(batch: Batch) -> str:
    return (
        f"  {_TITLES[batch.stage]:<12}{f'{batch.requests} x ({batch.prompt:,} + {batch.output}) tokens':<26}"
    )


def stage_end(outcome: Outcome) -> str:
    if outcome.died:
        result = "the engine died"
    elif outcome.failed:
        result = "timed out" if outcome.timed_out else f"{outcome.failed} failed"
    else:
        wait = max((reply.first_token or 0) - reply.sent for reply in outcome.replies)
        result = f"{outcome.preemptions} preempted" if outcome.preemptions else f"first token in {wait:.2f} s"
    return f"{outcome.seconds:5.1f} s, {result}"


def verdict(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.findings:
        lines = _trouble(diagnosis)
    elif diagnosis.from_log:
        lines = ["Healthy: this log shows no memory trouble."]
    else:
        lines = ["Healthy: every request was served, with no sign of memory trouble."]
    notes = [line for note in diagnosis.notes for line in wrap(f"Note: {note}", hanging="      ")]
    return lines + [""] * bool(notes and diagnosis.findings) + notes


def _trouble(diagnosis: Diagnosis) -> list[str]:
    last = diagnosis.findings[-1]
    if last.cause is Cause.OTHER and not last.certain:
        lines = ["Trouble, of a kind that cannot be told from outside."]
    else:
        lines = wrap(f"Trouble: {'' if last.certain else 'most likely '}{last.cause.headline}.")
    for finding in diagnosis.findings:
        lines += wrap(f"{finding.stage.value}: {finding.message}", "  ") + wrap(finding.evidence, "    > ")
    if not last.certain and not diagnosis.from_log:
        lines.append("  The engine's log can tell for sure: kvgate doctor --log FILE")
    if changes := remedies(diagnosis):
        lines += [
            "",
            *wrap(f"{_direction(diagnosis, last)} Make one change at a time, then run doctor again:".strip()),
        ]
    for rank, remedy in enumerate(changes, 1):
        lines += wrap(remedy.change, f"  {rank}. ", "     ") + [f"       {flag}" for flag in remedy.flags]
    return lines


def _direction(diagnosis: Diagnosis, last: Finding) -> str:
    """The usual mistake is to lower the fraction for anything that says "out of memory"."""
    if pulls_both_ways(diagnosis):
        return "The pool is too small as well, so a lower memory fraction comes last."
    if last.cause is Cause.WEIGHTS or last.before_pool:
        return "No memory fraction will help."
    if last.cause.kind == "kv_pool":
        return "A lower memory fraction would make this worse."
    if last.cause.kind in ("activations", "cuda_graphs"):
        return "A higher memory fraction would make this worse."
    return ""
