"""Diagnoses a start-up or crash log."""

import re
from dataclasses import replace

from kvgate._doctor.findings import Cause, Diagnosis, Finding, Stage
from kvgate._doctor.logs.launches import Run, read_runs
from kvgate._doctor.logs.scanner import Hit
from kvgate._doctor.logs.signatures import ENGINES, Place, Step
from kvgate._doctor.setup import printable
from kvgate._plan.engines.vllm import Vllm
from kvgate._support.errors import UserError

#: Weights that take more of the GPU than this leave no room for a pool and a forward pass.
_MOST_FOR_WEIGHTS = 0.92
#: So many reports of the prefix cache's hits stand for real traffic.
_CACHE_REPORTS = 30
_GIB_IN = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0}

_AFTER_POOL = "after the KV pool had taken its share"
_BY_PLACE = {
    Place.GRAPH_PROFILE: (Cause.GRAPHS, "while the engine measured its CUDA graphs, before it had a KV pool"),
    Place.PROFILE: (Cause.PREFILL, "in the trial prefill that comes before the KV pool is allocated"),
    Place.CAPTURE: (Cause.GRAPHS, f"in CUDA graph capture, {_AFTER_POOL}"),
    Place.SAMPLER: (Cause.BATCH, f"in the sampler's warm-up with a full batch, {_AFTER_POOL}"),
    Place.POOL: (Cause.POOL_TOO_LARGE, "while the KV pool was being allocated"),
    Place.WEIGHTS: (Cause.WEIGHTS, "while the weights were loading"),
    Place.SERVING: (Cause.PREFILL, "in a forward pass, which needs memory outside the KV pool"),
    Place.WARM_UP: (Cause.PREFILL, f"in warm-up, {_AFTER_POOL}"),
    Place.DECODE: (Cause.BATCH, "in decoding or sampling, which needs memory outside the KV pool"),
}
_BY_STEP = {
    Step.LOADING: Place.WEIGHTS,
    Step.LOADED: Place.PROFILE,
    Step.POOLED: Place.WARM_UP,
    Step.CAPTURING: Place.CAPTURE,
    Step.CAPTURED: Place.WARM_UP,
}
_MESSAGES = {
    Cause.NO_POOL: "the weights loaded, but the memory fraction left nothing for the KV pool.",
    Cause.CONTEXT: "the engine refused to start with a pool that cannot hold one request of its context.",
    Cause.POOL_FULL: "the KV pool had no room for the running requests.",
    Cause.POOL_TOO_LARGE: "less memory was free than the fraction asks for. Other processes may hold some.",
    Cause.GPU_SHARED: "another process was taking or releasing memory on the engine's GPUs.",
    Cause.HOST: "the machine or the container had no RAM left. No memory fraction changes that.",
}


def diagnose_log(path: str) -> Diagnosis:
    runs = read_runs(path)
    diagnoses = [_diagnose(run, "standard input" if path == "-" else path) for run in runs]
    last = diagnoses[-1]
    started = runs[-1].step is Step.READY
    if not last.findings:
        for earlier in reversed(diagnoses[:-1]):
            if not earlier.findings or not earlier.findings[-1].died:
                continue
            # A start that works shows that a failed start was mended, but not that a crash under load was.
            if started and earlier.findings[-1].stage is Stage.STARTUP:
                last.notes.append(
                    f"An earlier launch in this log failed: {earlier.findings[-1].cause.headline}."
                )
                break
            earlier.notes.append("The engine was launched again later in this log.")
            return earlier
        if last.setup.engine == "unknown":
            raise UserError(
                f"{last.source} has nothing that vLLM or SGLang logs. Is it the engine's own output?"
            )
        if not started:
            during = f", while it was {runs[-1].step.value}" if runs[-1].step else ""
            last.notes.append(f"The log ends before the engine is ready{during}.")
    return last


def _diagnose(run: Run, source: str) -> Diagnosis:
    setup, figures = run.setup, run.figures
    setup.engine = next((name for name in ENGINES if name in run.engines), "unknown")
    setup.learn(figures)
    setup.context = int(figures.get("context", 0)) or setup.context
    setup.kv_tokens = int(figures.get("kv_tokens", 0)) or None
    if setup.engine == "vllm" and run.listed_changes and setup.release and not setup.memory_fraction:
        setup.memory_fraction = Vllm.default_fraction(setup.release)
    diagnosis = Diagnosis(source, setup, from_log=True)
    diagnosis.figures = {n: figures[n] for n in ("weights_gib", "kv_gib", "max_concurrency") if n in figures}
    diagnosis.cache_unused = run.cache_reports >= _CACHE_REPORTS and run.hit_shares < 0.01 * run.cache_reports
    # Not so for vLLM: it would have refused to start, and the count that it logs for a hybrid is no budget.
    if setup.engine == "sglang" and setup.kv_tokens and setup.context and setup.kv_tokens < setup.context:
        diagnosis.findings.append(short_pool(Stage.STARTUP, setup.kv_tokens, setup.context))
    ending = _ending(run)
    # That is common with a model's default context, and would only distract from a crash of another kind.
    if ending and ending.cause.kind != "kv_pool":
        diagnosis.findings.clear()
    diagnosis.findings += filter(None, [_pressure(run), ending])
    if run.error and not diagnosis.findings:
        diagnosis.notes.append(f"It logged an error, with no sign that it died of it. {_quote(run.error)}")
    return diagnosis


def short_pool(stage: Stage, pool: int, context: int) -> Finding:
    message = (
        f"the pool holds {pool:,} tokens and the context is {context:,}, so longer requests are refused."
    )
    return Finding(Cause.CONTEXT, stage, message, context=pool)


def _pressure(run: Run) -> Finding | None:
    hit = run.preemption or run.saturation
    if hit is None:
        return None
    lines = run.preemptions or run.saturations
    what = "requests were pushed out of a full pool" if run.preemption else "requests waited for a full pool"
    line = run.saturation.head + run.saturation.tail if run.saturation else ""
    running = _number(r"(?:Running|#running-req): (\d{1,9})", line)
    message = f"{what} ({lines:,} such line{'s' * (lines > 1)}). That slows them, but is no crash."
    # So many filled the pool, so the cap has to be lower.
    cap = max(1, int(running * 0.8)) if running else None
    return Finding(
        Cause.POOL_FULL, Stage.SERVING, message, _quote(hit, whole_line=not run.preemption), running=cap
    )


def _ending(run: Run) -> Finding | None:
    serving = run.step is Step.READY or Place.SERVING in run.places
    stage = Stage.SERVING if serving else Stage.STARTUP
    if run.failure:
        cause, hit = run.failure
        finding = Finding(cause, stage, _MESSAGES.get(cause, ""), _quote(hit), died=True)
        if cause is Cause.UNPLACED:
            return _place(run, finding, hit.tail)
        return _with_figures(run, finding, hit.match.string[hit.match.start() :][:1000])
    # While it serves, an exception alone is one request's trouble.
    error = run.last_words or (run.error if run.death or not serving else None)
    # SGLang ends itself with SIGKILL after any exception, so a kill counts only where there was none.
    if run.kill and not error and (not run.death or re.search(r"died|is dead|Dead|init", run.death.match[0])):
        message = "a process was killed with no error of its own, as the kernel does when RAM runs out."
        return Finding(Cause.HOST, stage, message, _quote(run.kill), certain=False, died=True)
    if hit_ := error or run.death:
        if re.search(r"(?<!\w)Memory$", hit_.head):
            return Finding(Cause.HOST, stage, _MESSAGES[Cause.HOST], _quote(hit_), died=True)
        message = "the engine failed, and the log shows no allocation that did."
        return Finding(Cause.OTHER, stage, message, _quote(hit_, whole_line=not error), died=True)
    return None


def _place(run: Run, finding: Finding, text: str) -> Finding:
    """The allocator's message is the same wherever it fails, and the remedies are not."""
    place = _where(run)
    if place is None:
        message = (
            "an allocation failed, but not where this log shows. Give the whole log, with its traceback."
        )
        return replace(finding, message=message)
    cause, where = _BY_PLACE[place]
    if place is Place.WEIGHTS and run.has_pool:
        cause, where = Cause.POOL_TOO_LARGE, f"while a draft model was loading, {_AFTER_POOL}"
    before_pool = cause is Cause.WEIGHTS or place in (Place.PROFILE, Place.GRAPH_PROFILE)
    message = f"GPU memory ran out {where}."
    if held := _held_by_others(text, before_pool or place is Place.POOL):
        cause, message = Cause.GPU_SHARED, f"{message} About {held:.1f} GiB was held outside this engine."
    stage = Stage.SERVING if place in (Place.SERVING, Place.DECODE) else Stage.STARTUP
    return replace(finding, cause=cause, stage=stage, message=message, before_pool=before_pool)


def _where(run: Run) -> Place | None:
    places = [place for place in Place if place in run.places]
    serving = Place.DECODE if Place.DECODE in places else Place.SERVING
    if run.step is Step.READY or places[:1] == [Place.SERVING]:
        return serving
    if places and places[0] not in (Place.DECODE, Place.FORWARD):
        return places[0]
    if run.step is Step.LOADED and run.setup.engine == "sglang":
        # It makes no trial prefill.
        return Place.POOL
    if run.step:
        return _BY_STEP[run.step]
    return serving if places else None


def _held_by_others(text: str, early: bool) -> float | None:
    """From PyTorch's account of the GPU. In a container it lists the engine as just another process."""

    def gib(pattern: str) -> float | None:
        size = re.search(pattern.replace("SIZE", r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"), text)
        return None if size is None else float(size[1]) * _GIB_IN[size[2]]

    total, free, own = gib(r"total capaci?ty of SIZE"), gib("SIZE is free"), gib("this process has SIZE")
    if own is None and early and (allocated := gib("SIZE is allocated by PyTorch")) is not None:
        own = allocated + (gib("SIZE is reserved by PyTorch") or 0)
    if total is None or free is None or own is None:
        return None
    # Less than this may be the engine's own CUDA context and communication buffers.
    return total - free - own if total - free - own > max(3, total / 4) else None


def _with_figures(run: Run, finding: Finding, text: str) -> Finding:
    """Adds what would have worked, from the figures in and before the message."""
    if finding.cause is Cause.CONTEXT:
        run.setup.context = int(_number(r"max seq len \((\d{1,12})\)", text) or 0) or run.setup.context
        longest = _number(r"(?:maximum model length is|stored in KV cache \()\s*(\d{1,12})", text)
        needed, had = (_number(p, text) for p in (r"([\d.]+) Gi?B KV", r"cache memory \(([\d.]+) Gi?B"))
        if not longest and needed and had and run.setup.context:
            longest = run.setup.context * had / needed
        return replace(finding, context=int(longest or 0) or None)
    if finding.cause is Cause.POOL_FULL:
        slots = int(_number(r"Mamba cache blocks \((\d{1,12})\)", text) or 0)
        return replace(finding, stage=Stage.STARTUP if slots else Stage.SERVING, running=slots or None)
    if finding.cause is Cause.POOL_TOO_LARGE:
        run.setup.learn({"gpu_memory_utilization": _number(r"\(([\d.]+), [\d.]+ GiB\)", text)})
        free, total = _number(r"\(([\d.]+)/[\d.]+ GiB", text), _number(r"/([\d.]+) GiB", text)
        return replace(finding, fraction=free / total if free and total else None)
    if finding.cause is Cause.NO_POOL:
        run.setup.learn({"mem_fraction_static": _number(r"under --mem-fraction-static=(\d\.\d+)", text)})
        return _without_pool(run, finding, _number(r"--mem-fraction-static above (\d\.\d+)", text))
    return finding


def _without_pool(run: Run, finding: Finding, least: float | None) -> Finding:
    """Both engines ask for a higher fraction here, even where none would do."""
    figures, fraction = run.figures, run.setup.memory_fraction
    share = least
    if share is None and figures.get("free_before_gib") and "free_after_gib" in figures:
        least = share = 1 - figures["free_after_gib"] / figures["free_before_gib"]
    elif total := figures.get("total_gib"):
        share = figures.get("weights_gib", 0) / total
        least = fraction - figures["kv_gib"] / total if fraction and "kv_gib" in figures else None
    if share and share > _MOST_FOR_WEIGHTS:
        message = (
            f"the weights take {share:.0%} of the GPU's memory, so no fraction leaves room for a KV pool."
        )
        return replace(finding, cause=Cause.WEIGHTS, message=message)
    return replace(finding, fraction=least)


def _number(pattern: str, text: str) -> float | None:
    found = re.search(pattern, text)
    try:
        return None if found is None else float(found[1])
    except ValueError:
        return None


def _quote(hit: Hit, whole_line: bool = False) -> str:
    """The message with its exception's name, but without timestamps and rank prefixes."""
    lead = re.search(
        r"[^\])]*$" if whole_line else r"(?:[\w.]+(?:Error|Exception): )?[\w.]*$", hit.head[-200:]
    )
    # In a JSON log the line goes on after its escaped end.
    text = (lead[0] if lead else "") + hit.tail.split("\\n")[0]
    return f"Line {hit.line:,}: {printable(text)}"
