"""What a deployment is, and what each engine's rules must say about it."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvgate._plan.gpus import Gpu
from kvgate._plan.models.model import Model
from kvgate._plan.units import GIB

Version = tuple[int, int, int]


def parse_version(text: str) -> Version | None:
    parts = re.fullmatch(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?([.+a-z-].*)?", text)
    return None if parts is None else (int(parts[1]), int(parts[2]), int(parts[3] or 0))


@dataclass(frozen=True)
class Deployment:
    """None leaves a value to the engine's default or to an estimate. Sizes are bytes on one GPU."""

    model: Model
    engine: type["Engine"]
    version: Version
    gpu: Gpu | None
    tp: int
    kv_dtype: str
    context: int
    batch_tokens: int | None = None
    fraction: float | None = None
    weights: int | None = None
    graphs: int | None = None
    kv: int | None = None
    prefix_caching: bool = True
    graph_batch: int | None = None
    """The most sequences in a captured batch."""

    @property
    def element(self) -> int:
        return 1 if self.kv_dtype.startswith("fp8") else 2

    @property
    def rules(self) -> "Engine":
        return self.engine(self)


@dataclass(frozen=True)
class Split:
    """One GPU's memory."""

    total: int
    weights: int
    activations: int
    graphs: int
    runtime: int
    kv: int
    doubt: int
    """How far off `kv` may be when it is estimated."""

    @property
    def slack(self) -> int:
        return self.total - self.weights - self.activations - self.graphs - self.runtime - self.kv


@dataclass(frozen=True)
class Pool:
    tokens: int
    """The count that this version of the engine logs."""
    concurrency: float
    request_bytes: int
    """What a request of the full context holds on one GPU, padding included."""
    layout: str = ""
    exact: bool = True
    """Whether the figures follow from the pool's size alone, and not from the kernels picked too."""


class Engine(ABC):
    """One engine's rules, applied to one deployment."""

    name: ClassVar[str]
    oldest: ClassVar[Version]
    newest: ClassVar[Version]
    """The range of releases that the rules describe."""
    fraction_flag: ClassVar[str]
    context_flag: ClassVar[str]
    tp_flag: ClassVar[str]
    chunk_flag: ClassVar[str]
    running_flag: ClassVar[str]
    no_prefix_cache_flag: ClassVar[str]
    when_pool_is_short: ClassVar[str]

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.model = deployment.model
        self.version = deployment.version

    @property
    @abstractmethod
    def batch_tokens(self) -> int:
        """The most tokens in one step."""

    @property
    @abstractmethod
    def graph_batch(self) -> int:
        """The most sequences in a captured batch."""

    @property
    @abstractmethod
    def fraction(self) -> float | None:
        """The memory fraction in force, if one is."""

    @abstractmethod
    def graphs(self) -> int:
        """The estimated size of the CUDA graphs."""

    @abstractmethod
    def split(self, gpu: Gpu, weights: int) -> Split:
        """How the engine would divide `gpu` by its memory fraction."""

    @abstractmethod
    def pool(self, kv: int, context: int) -> Pool:
        """What `kv` bytes hold."""

    @staticmethod
    @abstractmethod
    def graph_batch_flag(version: Version, size: int) -> str: ...

    @staticmethod
    @abstractmethod
    def no_graphs_flag(version: Version) -> str: ...

    @staticmethod
    @abstractmethod
    def kv_dtype_flag(dtype: str) -> str: ...

    @abstractmethod
    def launch(self, split: Split | None) -> list[str]:
        """The command that starts this deployment, each flag in one piece with its value."""

    def margin(self, split: Split) -> int:
        """The slack to leave when recommending a fraction, since the overheads are estimates."""
        return GIB // 2

    def notes(self) -> list[str]:
        return []

    def _shared_flags(self) -> list[str]:
        deployment = self.deployment
        flags = [f"{self.tp_flag} {deployment.tp}"] if deployment.tp > 1 else []
        flags.append(f"{self.context_flag} {deployment.context}")
        # Named wherever the engine's own choice could differ from the one planned for.
        if deployment.element == 1 or self.model.declared_kv_bits or self.model.is_sparse:
            flags.append(self.kv_dtype_flag(deployment.kv_dtype))
        if deployment.graphs == 0:
            flags.append(self.no_graphs_flag(self.version))
        if deployment.graph_batch:
            flags.append(self.graph_batch_flag(self.version, deployment.graph_batch))
        return flags
