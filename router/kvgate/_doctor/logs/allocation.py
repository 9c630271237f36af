"""Works out what the memory was for when the GPU's allocator failed.

The allocator's message is the same wherever it fails, but the remedies differ. The traceback tells the place,
and without one, the last step of start-up that was logged does.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from kvgate._doctor.engines.registry import traits_of
from kvgate._doctor.findings import Cause, Finding, Stage
from kvgate._doctor.log_patterns import Place, Step
from kvgate._doctor.logs.launches import Launch


class _Meaning(NamedTuple):
    cause: Cause
    #: Completes the sentence "GPU memory ran out ...".
    when: str


_AFTER_KV_CACHE = "after the KV pool had taken its share"
_MEANINGS = {
    Place.GRAPH_PROFILE: _Meaning(
        Cause.GRAPHS, "while the engine measured its CUDA graphs, before it had a KV pool"
    ),
    Place.PROFILE: _Meaning(Cause.PREFILL, "in the trial prefill that comes before the KV pool is allocated"),
    Place.CAPTURE: _Meaning(Cause.GRAPHS, f"in CUDA graph capture, {_AFTER_KV_CACHE}"),
    Place.SAMPLER: _Meaning(Cause.BATCH, f"in the sampler's warm-up with a full batch, {_AFTER_KV_CACHE}"),
    Place.KV_CACHE: _Meaning(Cause.KV_CACHE_TOO_LARGE, "while the KV pool was being allocated"),
    Place.WEIGHTS: _Meaning(Cause.WEIGHTS, "while the weights were loading"),
    Place.SERVING: _Meaning(Cause.PREFILL, "in a forward pass, which needs memory outside the KV pool"),
    Place.WARM_UP: _Meaning(Cause.PREFILL, f"in warm-up, {_AFTER_KV_CACHE}"),
    Place.DECODE: _Meaning(Cause.BATCH, "in decoding or sampling, which needs memory outside the KV pool"),
}
#: Weights that load after the KV cache is allocated are a draft model's, for speculative decoding.
_DRAFT_WEIGHTS = _Meaning(Cause.KV_CACHE_TOO_LARGE, f"while a draft model was loading, {_AFTER_KV_CACHE}")
_PLACE_AFTER_STEP = {
    Step.LOADING: Place.WEIGHTS,
    Step.LOADED: Place.PROFILE,
    Step.KV_CACHE_ALLOCATED: Place.WARM_UP,
    Step.CAPTURING: Place.CAPTURE,
    Step.CAPTURED: Place.WARM_UP,
}
_GIB_PER_UNIT = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0}
_SIZE = r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"
#: Memory outside PyTorch's account may be the engine's own CUDA context and communication buffers, unless it
#: is more than both of these.
_MAX_OWN_OVERHEAD_GIB = 3
_MAX_OWN_OVERHEAD_FRACTION = 0.25


def explain_allocation_failure(launch: Launch, finding: Finding, allocator_message: str) -> Finding:
    """Gives `finding` its real cause, if the log shows it."""
    place = _place_of_failure(launch)
    if place is None:
        message = (
            "an allocation failed, but not where this log shows. Give the whole log, with its traceback."
        )
        return replace(finding, message=message)
    cause, when = _DRAFT_WEIGHTS if place is Place.WEIGHTS and launch.has_kv_cache else _MEANINGS[place]
    before_kv_cache = cause is Cause.WEIGHTS or place in (Place.PROFILE, Place.GRAPH_PROFILE)
    message = f"GPU memory ran out {when}."
    is_early = before_kv_cache or place is Place.KV_CACHE
    if others_gib := _gib_used_by_other_processes(allocator_message, is_early):
        cause = Cause.GPU_SHARED
        message += f" About {others_gib:.1f} GiB was held outside this engine."
    stage = Stage.SERVING if place in (Place.SERVING, Place.DECODE) else Stage.STARTUP
    return replace(finding, cause=cause, stage=stage, message=message, before_kv_cache=before_kv_cache)


def _place_of_failure(launch: Launch) -> Place | None:
    first = next((place for place in Place if place in launch.places), None)
    while_serving = Place.DECODE if Place.DECODE in launch.places else Place.SERVING
    if launch.step is Step.READY or first is Place.SERVING:
        return while_serving
    # Frames of a forward pass alone prove nothing, since start-up runs forward passes too.
    if first not in (None, Place.DECODE, Place.FORWARD):
        return first
    if launch.step is Step.LOADED and not traits_of(launch.setup.engine).profiles_activations:
        return Place.KV_CACHE
    if launch.step:
        return _PLACE_AFTER_STEP[launch.step]
    return while_serving if first else None


def _gib_used_by_other_processes(allocator_message: str, is_early: bool) -> float | None:
    """From the figures in PyTorch's message. `None` unless it clearly exceeds the engine's overheads."""

    def gib(pattern: str) -> float | None:
        size = re.search(pattern, allocator_message)
        return None if size is None else float(size[1]) * _GIB_PER_UNIT[size[2]]

    total = gib(rf"total capaci?ty of {_SIZE}")
    free = gib(rf"{_SIZE} is free")
    own = gib(rf"this process has {_SIZE}")
    # In a container the message lists the engine as just another process. Early in start-up, though, nearly
    # all of the engine's memory is PyTorch's, which the message does give.
    if own is None and is_early and (allocated := gib(rf"{_SIZE} is allocated by PyTorch")) is not None:
        own = allocated + (gib(rf"{_SIZE} is reserved by PyTorch") or 0)
    if total is None or free is None or own is None:
        return None
    others = total - free - own
    return others if others > max(_MAX_OWN_OVERHEAD_GIB, total * _MAX_OWN_OVERHEAD_FRACTION) else None
