"""What to change for each cause, in the engine's own flags."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvgate._doctor.findings import Cause, Diagnosis, Finding
from kvgate._doctor.setup import POOL_CAPS, Setup
from kvgate._plan.engines.rules import Engine, Version
from kvgate._plan.engines.sglang import Sglang
from kvgate._plan.engines.vllm import Vllm

RULES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang}
_FRACTION_STEP = 0.05
#: SGLang's activations and graphs live outside its fraction, so it must leave more.
_HIGHEST_FRACTION = {Vllm.name: 0.95, Sglang.name: 0.93}
#: The smallest default of either engine.
_SMALL_CHUNK = 2048
_SHORTEST_CONTEXT = 256
#: Before this, vLLM prefills whole prompts by default, and refuses a step that is shorter than its context.
_ALWAYS_CHUNKS = (0, 8, 0)


@dataclass(frozen=True)
class Remedy:
    change: str
    #: Alternatives, if the engine or its release is unknown.
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Case:
    diagnosis: Diagnosis
    finding: Finding
    setup: Setup
    rules: type[Engine]

    def spelled(self, flag: Callable[[Version], str]) -> tuple[str, ...]:
        if self.setup.release:
            return (flag(self.setup.release),)
        new, old = flag(self.rules.newest), flag(self.rules.oldest)
        return (new,) if new == old else (new, f"{old} (older releases)")

    @property
    def pool_cap(self) -> tuple[str, int] | None:
        """The flag that sets the pool's size in place of the fraction, and its value."""
        for name in POOL_CAPS:
            cap = self.setup.pool_caps.get(name)
            # SGLang ignores a cap above what the fraction allows, and rounds one down to whole pages.
            if cap and (name != "max_total_tokens" or (self.setup.kv_tokens or 0) > cap - 256):
                return "--" + name.replace("_", "-"), cap
        return None

    @property
    def fraction(self) -> float | None:
        release = self.setup.release
        takes_all = self.rules is Vllm and release and Vllm.default_fraction(release) is None
        return self.setup.memory_fraction or (1.0 if takes_all else None)


def _now(value: float | None) -> str:
    return "" if value is None else f" (now {value:,})"


def _larger_pool(case: _Case) -> Remedy | None:
    if cap := case.pool_cap:
        change = f"Raise or drop the limit on the pool{_now(cap[1])}, which overrides the memory fraction."
        return Remedy(change, (f"{cap[0]} {2 * cap[1]}",))
    now, least, most = case.fraction, case.finding.fraction, _HIGHEST_FRACTION[case.rules.name]
    if now is None and least is None:
        return Remedy(
            f"Raise the memory fraction by {_FRACTION_STEP}, to at most {most}.",
            (f"{case.rules.fraction_flag} FRACTION",),
        )
    floor = max(now or 0, least or 0)
    if floor >= most:
        return None
    # A low fraction is far from the danger of leaving too little, and small steps from it cost many restarts.
    value = min(most, floor + max(_FRACTION_STEP, (0.8 - floor) / 2))
    return Remedy(f"Raise the memory fraction{_now(now)}.", (f"{case.rules.fraction_flag} {value:.2f}",))


def _smaller_pool(case: _Case) -> Remedy | None:
    if case.finding.before_pool:
        return None
    if cap := case.pool_cap:
        return Remedy(f"Lower the limit on the pool{_now(cap[1])}.", (f"{cap[0]} {cap[1] * 85 // 100}",))
    now, free = case.fraction, case.finding.fraction
    if now is None and free is None:
        return Remedy(
            f"Lower the memory fraction by {_FRACTION_STEP}.", (f"{case.rules.fraction_flag} FRACTION",)
        )
    value = math.floor(free * 100 - 1) / 100 if free else min((now or 1) - _FRACTION_STEP, 0.9)
    if value < 0.1:
        return None
    return Remedy(f"Lower the memory fraction{_now(now)}.", (f"{case.rules.fraction_flag} {value:.2f}",))


def _fewer_tokens(case: _Case) -> Remedy | None:
    tokens = case.setup.kv_tokens
    if case.rules is not Sglang or not tokens or case.pool_cap:
        return None
    return Remedy(
        f"Cap the pool's total tokens{_now(tokens)}.", (f"--max-total-tokens {tokens * 85 // 100}",)
    )


def _fewer_running(case: _Case) -> Remedy | None:
    now = case.setup.max_running
    if now == 1:
        return None
    change = f"Cap the running requests{_now(now)}."
    if case.finding.cause is Cause.POOL_FULL:
        change += " The rest then wait their turn and lose no work."
        if not case.finding.running:
            change += " Divide the pool by a typical request's tokens."
            return Remedy(change, (f"{case.rules.running_flag} N",))
    value = case.finding.running or min((now or 128) // 2, 64)
    return None if now and value >= now else Remedy(change, (f"{case.rules.running_flag} {value}",))


def _smaller_chunk(case: _Case) -> Remedy | None:
    now = case.setup.prefill_chunk
    if case.rules is Vllm and not now and (case.setup.release or Vllm.newest) < _ALWAYS_CHUNKS:
        return None
    value = min(now // 2, 4096) if now else _SMALL_CHUNK // 2
    if value < 256:
        return None
    return Remedy(f"Prefill in smaller chunks{_now(now)}.", (f"{case.rules.chunk_flag} {value}",))


def _shorter_context(case: _Case) -> Remedy | None:
    now, fits = case.setup.context, case.finding.context
    if not fits and not now:
        return Remedy("Shorten the context.", (f"{case.rules.context_flag} TOKENS",))
    # The pool varies a little from one start to the next.
    value = (fits or (now or 0) // 2) // _SHORTEST_CONTEXT * _SHORTEST_CONTEXT
    return (
        Remedy(f"Shorten the context{_now(now)}.", (f"{case.rules.context_flag} {value}",)) if value else None
    )


def _fp8_kv(case: _Case) -> Remedy | None:
    # A limit in tokens or blocks stays as it is, whatever they cost.
    if "fp" in (case.setup.kv_cache_dtype or "").replace("fp16", "") or (
        case.pool_cap and "bytes" not in case.pool_cap[0]
    ):
        return None
    change = "Keep KV in FP8, which about doubles the pool's tokens. Check the answers' quality."
    return Remedy(change, (case.rules.kv_dtype_flag("fp8"),))


def _no_prefix_cache(case: _Case) -> Remedy | None:
    if not case.diagnosis.cache_unused or case.setup.prefix_caching is False:
        return None
    change = "Turn off the prefix cache, which nothing hits. This frees memory only with linear layers."
    return Remedy(change, (case.rules.no_prefix_cache_flag,))


def _smaller_graphs(case: _Case) -> Remedy | None:
    now = case.setup.graph_batch if case.rules is Sglang else case.setup.max_running
    if now == 1:
        return None
    size = min(now // 2, 32) if now else 32 if case.rules is Vllm else 4
    flags = case.spelled(lambda version: case.rules.graph_batch_flag(version, size))
    return Remedy(f"Capture graphs for smaller batches{_now(now)}.", flags)


def _no_graphs(case: _Case) -> Remedy | None:
    if case.setup.cuda_graphs is False:
        return None
    return Remedy("Turn off CUDA graphs, which slows decoding.", case.spelled(case.rules.no_graphs_flag))


def _more_gpus(case: _Case) -> Remedy:
    now = case.setup.tensor_parallel
    return Remedy(f"Spread the model over more GPUs{_now(now)}.", (f"{case.rules.tp_flag} {2 * (now or 1)}",))


def _smaller_weights(case: _Case) -> Remedy:
    what = (
        "a smaller model"
        if case.setup.quantization
        else "a quantised checkpoint (FP8, AWQ) or a smaller model"
    )
    return Remedy(f"Serve {what}. `kvgate plan MODEL --gpu GPU` shows what fits.")


_Step = Callable[[_Case], Remedy | None]


def _for_vllm(step: _Step) -> _Step:
    """vLLM takes its peak activations out of the pool's memory; SGLang does not."""
    return lambda case: step(case) if case.rules is Vllm else None


def _advice(text: str) -> _Step:
    return lambda _: Remedy(text)


_REPLICA = _advice("Add a replica behind `kvgate serve`, which also queues what would not fit.")
_FREE_GPU = _advice("Stop what else uses the GPU, or pick a free one. `nvidia-smi` lists the processes.")
_STEPS: dict[Cause, tuple[_Step, ...]] = {
    Cause.WEIGHTS: (_more_gpus, _smaller_weights),
    Cause.NO_POOL: (
        _larger_pool,
        *map(_for_vllm, (_smaller_chunk, _fewer_running, _shorter_context)),
        _more_gpus,
        _smaller_weights,
    ),
    Cause.CONTEXT: (_shorter_context, _larger_pool, _fp8_kv, _more_gpus),
    Cause.POOL_FULL: (_larger_pool, _fewer_running, _fp8_kv, _no_prefix_cache, _REPLICA),
    Cause.PREFILL: (_smaller_pool, _smaller_chunk, _shorter_context, _fewer_running, _fewer_tokens),
    Cause.BATCH: (_smaller_pool, _fewer_running, _smaller_chunk, _fewer_tokens),
    Cause.GRAPHS: (_smaller_pool, _smaller_graphs, _fewer_tokens, _no_graphs),
    Cause.POOL_TOO_LARGE: (_smaller_pool, _FREE_GPU),
    Cause.GPU_SHARED: (_FREE_GPU,),
    Cause.UNPLACED: (),
    Cause.HOST: (
        _advice("Give the machine or the container more RAM. `dmesg` or the pod's status confirms a kill."),
        _advice("Shrink any KV cache or weights that are offloaded to the host."),
    ),
    Cause.OTHER: (),
}


def remedies(diagnosis: Diagnosis) -> list[Remedy]:
    """For the gravest finding, from the change to try first."""
    finding, setup = diagnosis.findings[-1], diagnosis.setup
    steps = _STEPS[finding.cause]
    if setup.engine == "llama-server":
        pool = Remedy(
            "Enlarge the KV pool, or run fewer requests at once.", ("--ctx-size TOKENS", "--parallel N")
        )
        return [pool] if finding.cause.kind == "kv_pool" else []
    if pulls_both_ways(diagnosis):
        steps = tuple(sorted(steps, key=lambda step: step in (_smaller_pool, _fewer_tokens)))
    engines = [RULES[setup.engine]] if setup.engine in RULES else list(RULES.values())
    result = []
    for step in steps:
        found = [(rules, r) for rules in engines if (r := step(_Case(diagnosis, finding, setup, rules)))]
        if found:
            named = tuple(f"{rules.name}: {flag}" for rules, remedy in found for flag in remedy.flags)
            result.append(found[0][1] if len(engines) == 1 else replace(found[0][1], flags=named))
    return result


def pulls_both_ways(diagnosis: Diagnosis) -> bool:
    """Whether the pool was already filling up when memory outside it ran out."""
    *earlier, last = diagnosis.findings
    return last.cause.kind in ("activations", "cuda_graphs") and any(
        f.cause is Cause.POOL_FULL for f in earlier
    )
