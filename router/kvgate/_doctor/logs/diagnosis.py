"""Turns the launches in a log into one diagnosis."""

import re

from kvgate._doctor.engines.registry import author_of_log, learn_settings, traits_of
from kvgate._doctor.findings import (
    MIN_USEFUL_HIT_RATE,
    Cause,
    Diagnosis,
    Finding,
    Stage,
    cache_smaller_than_context,
)
from kvgate._doctor.log_patterns import Place, Step
from kvgate._doctor.logs.allocation import explain_allocation_failure
from kvgate._doctor.logs.failure_figures import add_fitting_setting
from kvgate._doctor.logs.launches import Launch, read_launches
from kvgate._doctor.logs.scanner import Hit
from kvgate._doctor.printable import printable
from kvgate._engines.facts import UNKNOWN_ENGINE
from kvgate._support.errors import UserError

#: With fewer reports of prefix cache hits than this, the log shows too little traffic to judge the cache by.
_MIN_PREFIX_CACHE_REPORTS = 30
#: The limit to suggest on running requests, as a fraction of the number that filled the KV cache.
_RUNNING_LIMIT_FRACTION = 0.8
#: How much of the text before a message is searched for the start of its quotation.
_QUOTE_LEAD_CHARS = 200
_PROFILE_FIGURES = ("weights_gib", "kv_gib", "max_concurrency")
_MESSAGES = {
    Cause.NO_KV_CACHE: "the weights loaded, but the memory fraction left nothing for the KV pool.",
    Cause.CONTEXT: "the engine refused to start with a pool that cannot hold one request of its context.",
    Cause.KV_CACHE_FULL: "the KV pool had no room for the running requests.",
    Cause.KV_CACHE_TOO_LARGE: (
        "less memory was free than the fraction asks for. Other processes may hold some."
    ),
    Cause.GPU_SHARED: "another process was taking or releasing memory on the engine's GPUs.",
    Cause.HOST: "the machine or the container had no RAM left. No memory fraction changes that.",
}


def diagnose_log(path: str) -> Diagnosis:
    """Diagnoses the last launch, unless that shows no trouble and an earlier one's death still matters."""
    launches = read_launches(path)
    source = "standard input" if path == "-" else path
    *earlier, last = [_diagnose(launch, source) for launch in launches]
    if last.findings:
        return last
    step = launches[-1].step
    deaths = [diagnosis for diagnosis in earlier if diagnosis.findings and diagnosis.findings[-1].died]
    if deaths:
        previous = deaths[-1]
        fatal = previous.findings[-1]
        # A successful start shows that a failed start was mended, but not that a crash under load was.
        if step is not Step.READY or fatal.stage is not Stage.STARTUP:
            previous.notes.append("The engine was launched again later in this log.")
            return previous
        last.notes.append(f"An earlier launch in this log failed: {fatal.cause.headline}.")
    if last.setup.engine == UNKNOWN_ENGINE:
        raise UserError(f"{source} has nothing that vLLM or SGLang logs. Is it the engine's own output?")
    if step is not Step.READY:
        during = f", while it was {step.value}" if step else ""
        last.notes.append(f"The log ends before the engine is ready{during}.")
    return last


def _diagnose(launch: Launch, source: str) -> Diagnosis:
    _complete_setup(launch)
    setup, reports = launch.setup, launch.prefix_cache_reports
    diagnosis = Diagnosis(
        source,
        setup,
        figures={name: launch.figures[name] for name in _PROFILE_FIGURES if name in launch.figures},
        from_log=True,
        prefix_cache_unused=(
            reports >= _MIN_PREFIX_CACHE_REPORTS and launch.hit_rate_sum < MIN_USEFUL_HIT_RATE * reports
        ),
    )
    small_cache = None
    if traits_of(setup.engine).starts_with_cache_below_context:
        small_cache = cache_smaller_than_context(Stage.STARTUP, setup)
    ending = _fatal_finding(launch)
    # A KV cache below the model's default context is common, and would distract from a crash of another kind.
    if ending and not ending.cause.needs_larger_kv_cache:
        small_cache = None
    diagnosis.findings += filter(None, [small_cache, _pressure_finding(launch), ending])
    if launch.error and not diagnosis.findings:
        diagnosis.notes.append(f"It logged an error, with no sign that it died of it. {_quote(launch.error)}")
    return diagnosis


def _complete_setup(launch: Launch) -> None:
    """Adds to the listed settings what only the whole of the launch's log shows."""
    setup, figures = launch.setup, launch.figures
    setup.engine = author_of_log(launch.marked_engines)
    learn_settings(setup, figures)
    setup.context = int(figures.get("context", 0)) or setup.context
    setup.kv_tokens = int(figures.get("kv_tokens", 0)) or None
    default_fraction = traits_of(setup.engine).default_fraction
    has_default_fraction = launch.unlisted_settings_are_defaults and not setup.memory_fraction
    if has_default_fraction and default_fraction and setup.release:
        setup.memory_fraction = default_fraction(setup.release)


def _pressure_finding(launch: Launch) -> Finding | None:
    """A full KV cache that the engine survived."""
    if launch.first_preemption:
        what, lines = "requests were pushed out of a full pool", launch.preemptions
        evidence = _quote(launch.first_preemption)
    elif launch.last_saturation:
        what, lines = "requests waited for a full pool", launch.saturations
        evidence = _quote(launch.last_saturation, whole_line=True)
    else:
        return None
    message = f"{what} ({lines:,} such line{'s' if lines > 1 else ''}). That slows them, but is no crash."
    running = launch.running_when_saturated
    limit = max(1, int(running * _RUNNING_LIMIT_FRACTION)) if running else None
    return Finding(Cause.KV_CACHE_FULL, Stage.SERVING, message, evidence, fitting_running=limit)


def _fatal_finding(launch: Launch) -> Finding | None:
    """What ended the launch, if trouble did."""
    was_serving = launch.step is Step.READY or Place.SERVING in launch.places
    stage = Stage.SERVING if was_serving else Stage.STARTUP
    if launch.failure:
        cause, hit = launch.failure
        finding = Finding(cause, stage, _MESSAGES.get(cause, ""), _quote(hit), died=True)
        if cause is Cause.GPU_ALLOCATION:
            return explain_allocation_failure(launch, finding, hit.rest)
        return add_fitting_setting(launch, finding, hit)

    # While the engine serves, an exception with no sign of death is only one request's trouble.
    error = launch.error_after_death or (launch.error if launch.death or not was_serving else None)
    # SGLang ends itself with SIGKILL after any exception, so a kill counts only if nothing else explains it.
    is_unexplained = not error and (not launch.death or launch.death_was_seen_from_outside)
    if launch.kill and is_unexplained:
        message = "a process was killed with no error of its own, as the kernel does when RAM runs out."
        return Finding(Cause.HOST, stage, message, _quote(launch.kill), certain=False, died=True)
    last_message = error or launch.death
    if last_message is None:
        return None
    if _is_python_memory_error(last_message):
        return Finding(Cause.HOST, stage, _MESSAGES[Cause.HOST], _quote(last_message), died=True)
    message = "the engine failed, and the log shows no allocation that did."
    return Finding(Cause.OTHER, stage, message, _quote(last_message, whole_line=not error), died=True)


def _is_python_memory_error(hit: Hit) -> bool:
    # The patterns for exceptions match from the word "Error" on.
    return bool(re.search(r"(?<!\w)Memory$", hit.before))


def _quote(hit: Hit, whole_line: bool = False) -> str:
    """The message from its exception's name on, or else the whole line after its timestamp and prefixes."""
    lead_pattern = r"[^\])]*$" if whole_line else r"(?:[\w.]+(?:Error|Exception): )?[\w.]*$"
    lead = re.search(lead_pattern, hit.before[-_QUOTE_LEAD_CHARS:])
    # In a JSON log the message ends at an escaped line break, and other fields follow.
    message, _, _ = hit.rest.partition("\\n")
    return f"Line {hit.line_number:,}: {printable((lead[0] if lead else '') + message)}"
