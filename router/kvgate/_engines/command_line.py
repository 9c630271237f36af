"""What each engine's `flags.py` provides: the flags that `plan` and `doctor` tell an operator to use."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from kvgate._engines.version import Version


@dataclass(frozen=True)
class CacheLimit:
    """A setting that sizes the KV cache directly, and so overrides the memory fraction."""

    #: Its name in the engine's log and API, and in doctor's profiles.
    setting: str
    unit: Literal["bytes", "blocks", "tokens"]
    #: Whether the engine ignores a value that is larger than what the memory fraction allows.
    only_shrinks: bool = False

    def flag(self, value: int) -> str:
        return f"--{self.setting.replace('_', '-')} {value}"


class CommandLine(ABC):
    """One engine's flags. Those whose spelling depends on the release or on the value are methods."""

    #: The engine's name as `plan --engine` takes it, and as it is written in a sentence.
    name: str
    title: str
    #: The range of releases that kvgate's knowledge of the engine was checked against.
    oldest: Version
    newest: Version

    #: The fraction of GPU memory that the engine may take.
    fraction_flag: str
    context_flag: str
    tensor_parallel_flag: str
    #: The most tokens that one step prefills.
    prefill_chunk_flag: str
    max_running_flag: str
    no_prefix_cache_flag: str
    #: If several are set, the first one listed applies.
    cache_limits: tuple[CacheLimit, ...]

    @abstractmethod
    def graph_batch_flag(self, version: Version, sequences: int) -> str:
        """Limits the batches for which CUDA graphs are captured."""

    @abstractmethod
    def no_graphs_flag(self, version: Version) -> str:
        """Turns CUDA graphs off."""

    @abstractmethod
    def kv_dtype_flag(self, dtype: str) -> str:
        """Sets the KV cache's data type, which is given as `plan --kv-cache-dtype` spells it."""
