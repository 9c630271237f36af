"""Puts a deployment through its engine's rules, and says whether it fits."""

import bisect
from dataclasses import dataclass, replace
from typing import Literal

from kvgate._plan.engines.rules import Deployment, Pool, Split
from kvgate._plan.models.config import MissingKeyError
from kvgate._plan.models.weights import weight_bytes
from kvgate._plan.units import GIB, gib


@dataclass(frozen=True)
class Problem:
    kind: Literal["weights", "cuda_graphs", "context"]
    message: str


@dataclass(frozen=True)
class Plan:
    deployment: Deployment
    weights: int | None
    split: Split | None
    """None without a GPU."""
    kv: int | None
    """None when neither a GPU nor the KV memory was given; only the pool's `request_bytes` holds then."""
    pool: Pool

    @property
    def is_exact(self) -> bool:
        return self.deployment.kv is not None and self.pool.exact

    @property
    def problem(self) -> Problem | None:
        split, rules = self.split, self.deployment.rules
        if split and (split.kv == 0 or split.slack + split.kv <= 0):
            share = f" at {rules.fraction_flag} {rules.fraction:g}" if rules.fraction and not split.kv else ""
            return Problem(
                "weights",
                f"{gib(split.weights)} of weights and the engine's overheads leave no room for a KV cache "
                f"in {gib(split.total)}{share}.",
            )
        if split and split.slack < 0:
            left = max(0, split.total - split.weights - split.kv)
            return Problem(
                "cuda_graphs",
                f"Weights and KV cache leave {gib(left)}, too little for CUDA graphs ({gib(split.graphs)}), "
                f"activations ({gib(split.activations)}) and the runtime ({gib(split.runtime)}). "
                "Expect to run out of memory in graph capture or the first full batch.",
            )
        if self.kv is not None and self.pool.concurrency < 1:
            return Problem(
                "context",
                f"The KV cache of {gib(self.kv)} cannot hold one request of {self.deployment.context:,} "
                f"tokens ({gib(self.pool.request_bytes)}). {rules.when_pool_is_short}.",
            )
        return None

    def concurrency_at(self, context: int) -> float:
        return self.deployment.rules.pool(self.kv or 0, context).concurrency

    @property
    def longest_context(self) -> int:
        """The longest single request that both the pool and the model allow."""
        limit = max(self.deployment.context, self.deployment.model.context_limit or 0)
        return bisect.bisect(range(1, limit + 1), False, key=lambda context: self.concurrency_at(context) < 1)

    @property
    def token_range(self) -> tuple[int, int] | None:
        """Where the engine's own count should fall, when the pool's size is an estimate."""
        deployment, split = self.deployment, self.split
        if split is None or deployment.kv is not None:
            return None
        doubt = split.doubt + GIB // 4 + (0 if deployment.weights else split.weights // 20)
        low, high = (
            deployment.rules.pool(max(0, split.kv + off), deployment.context) for off in (-doubt, doubt)
        )
        return low.tokens, high.tokens


def make_plan(deployment: Deployment) -> Plan:
    weights = deployment.weights
    if weights is None and (total := weight_bytes(deployment.model)):
        weights = total // deployment.tp
    try:
        split = _split(deployment, weights)
    except MissingKeyError:
        # With the pool's size given, its capacity does not depend on the rest of the GPU.
        if deployment.kv is None:
            raise
        split = None
    kv = split.kv if split else deployment.kv
    return Plan(deployment, weights, split, kv, deployment.rules.pool(kv or 0, deployment.context))


def _split(deployment: Deployment, weights: int | None) -> Split | None:
    if deployment.gpu is None:
        return None
    if weights is None:
        raise MissingKeyError(
            "no weight files were found, and config.json does not tell their size. Give --weights-gib."
        )
    split = deployment.rules.split(deployment.gpu, weights)
    return split if deployment.kv is None else replace(split, kv=deployment.kv)
