"""How an engine was launched, as far as it tells."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvgate._engines.parsing import as_count
from kvgate._plan.engines.rules import Version, parse_version

#: Settings that fix the pool's size whatever the memory fraction, from the one that outranks the others.
POOL_CAPS = ("num_gpu_blocks_override", "kv_cache_memory_bytes", "max_total_tokens")


def _fraction(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return round(number, 3) if math.isfinite(number) and 0 < number <= 1 else None


def _name(value: Any) -> str | None:
    return printable(value, 200) if isinstance(value, str) and value not in ("", "None") else None


def _on(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).lower())


def _off(value: Any) -> bool | None:
    return {"true": False, "false": True}.get(str(value).lower())


# Only these are ever read: an engine's settings also hold its API keys.
_SETTINGS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "max_model_len": ("context", as_count),
    "max_seq_len": ("context", as_count),
    "context_length": ("context", as_count),
    "context_len": ("context", as_count),
    "gpu_memory_utilization": ("memory_fraction", _fraction),
    "mem_fraction_static": ("memory_fraction", _fraction),
    "max_num_seqs": ("max_running", as_count),
    "max_running_requests": ("max_running", as_count),
    "max_num_batched_tokens": ("prefill_chunk", as_count),
    "chunked_prefill_size": ("prefill_chunk", as_count),
    "kv_cache_dtype": ("kv_cache_dtype", _name),
    "cache_dtype": ("kv_cache_dtype", _name),
    "quantization": ("quantization", _name),
    "tensor_parallel_size": ("tensor_parallel", as_count),
    "tp_size": ("tensor_parallel", as_count),
    "enable_prefix_caching": ("prefix_caching", _on),
    "disable_radix_cache": ("prefix_caching", _off),
    "enforce_eager": ("cuda_graphs", _off),
    "disable_cuda_graph": ("cuda_graphs", _off),
    "disable_decode_cuda_graph": ("cuda_graphs", lambda value: False if _on(value) else None),
    "cuda_graph_max_bs": ("graph_batch", as_count),
    "cuda_graph_max_bs_decode": ("graph_batch", as_count),
}


@dataclass
class Setup:
    """None is unknown. Capacities are for one data-parallel rank."""

    engine: str = "unknown"
    version: str | None = None
    model: str | None = None
    kv_tokens: int | None = None
    context: int | None = None
    memory_fraction: float | None = None
    max_running: int | None = None
    prefill_chunk: int | None = None
    kv_cache_dtype: str | None = None
    quantization: str | None = None
    tensor_parallel: int | None = None
    prefix_caching: bool | None = None
    cuda_graphs: bool | None = None
    graph_batch: int | None = None
    pool_caps: dict[str, int] = field(default_factory=dict)
    #: A release with the same flags, for SGLang's logs, which show their flags but no version.
    flags_like: Version | None = None

    @property
    def release(self) -> Version | None:
        known = parse_version(self.version or "")
        # A build from a clone without tags calls itself 0.1.dev or 0.0.0.
        return known if known and known >= (0, 2, 0) else self.flags_like

    def learn(self, values: Mapping[str, Any]) -> None:
        """Takes what it knows from settings under either engine's names."""
        for name, (attribute, parse) in _SETTINGS.items():
            if name in values and (value := parse(values[name])) is not None:
                setattr(self, attribute, value)
        # Beside `model_tag`, some vLLM releases leave `model` at its default.
        for name in ("model_tag", "model_path", "model"):
            self.model = self.model or _name(values.get(name))
        self.version = self.version or _name(values.get("version"))
        self.pool_caps |= {name: cap for name in POOL_CAPS if (cap := as_count(values.get(name)))}

    def settings(self) -> dict[str, Any]:
        """What is known, under the names that profiles keep."""
        names = dict.fromkeys(["kv_tokens", *(attribute for attribute, _ in _SETTINGS.values())])
        return {name: value for name in names if (value := getattr(self, name)) is not None} | self.pool_caps


def printable(text: str, limit: int = 240) -> str:
    """Another program's words on one line, with nothing that a terminal would obey."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * limit]).split())
    return text if len(text) <= limit else text[: limit - 4].rsplit(" ", 1)[0] + " ..."
