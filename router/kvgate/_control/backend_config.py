"""What the relay and the ledger are told of an engine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import certifi

from kvgate._config.settings import Backend, Settings
from kvgate._core_types.config import BackendConfig, BackendSpec
from kvgate._engines.facts import Cost, Facts
from kvgate._engines.parsing import COUNT_LIMIT


@dataclass(frozen=True)
class Target:
    """An engine, with the settings for all backends filled in."""

    url: str
    #: The name that its certificate and `Host` header have, where that is not the URL's.
    server_name: str | None = None
    api_key: str | None = None
    roots: Path | None = None
    kv_tokens: int | None = None
    max_running: int | None = None

    @classmethod
    def of(cls, backend: Backend, settings: Settings, server_name: str | None = None) -> "Target":
        key = backend.api_key or settings.backend_api_key
        roots = settings.backend_ca or Path(os.environ.get("SSL_CERT_FILE") or certifi.where())
        return cls(
            backend.url,
            server_name,
            key.get_secret_value() if key else None,
            roots if backend.url.startswith("https") else None,
            backend.kv_tokens or settings.kv_tokens,
            backend.max_running or settings.max_running,
        )

    def __repr__(self) -> str:
        return f"Target({self.url})"


def rank_names(url: str, facts: Facts) -> dict[int, str]:
    """Each data-parallel rank has its own cache, so to the core it is a backend of its own."""
    return {rank: f"{url}#{rank}" if len(facts.ranks) > 1 else url for rank in facts.ranks}


def cost_in_force(target: Target, facts: Facts) -> Cost:
    """A budget that the operator sets is in plain tokens."""
    return Cost() if target.kv_tokens else facts.cost


def backend_configs(target: Target, facts: Facts, cards: list[dict[str, Any]]) -> list[BackendConfig]:
    """The relay's `BackendConfig` for each rank."""
    cost = cost_in_force(target, facts)
    pool = facts.kv_tokens and round(facts.kv_tokens * cost.scale) - facts.reserved_tokens
    budget = target.kv_tokens or pool
    # A budget set below the pool caps what runs; the engine's cache is still as large as it was.
    memory = max(budget or 0, pool or 0)
    aliases = [
        str(alias) for card in cards if isinstance(card.get("aliases"), list) for alias in card["aliases"]
    ]
    max_running = target.max_running or facts.max_running
    spec: BackendSpec = {
        "models": [card["id"] for card in cards] + aliases,
        "budget": budget,
        "memory": int(memory * facts.cache_ratio) if memory or not facts.cache_ratio else None,
        "cost": {
            "block": min(facts.block, COUNT_LIMIT),
            "fixed": cost.fixed,
            "windowed": cost.windowed,
            "window": cost.window,
            "linear": cost.linear,
        },
        "cost_is_bound": cost.is_bound,
        "shares_prefixes": facts.shares_prefixes,
        "context": facts.context,
        "max_prompt": facts.max_prompt,
        "max_sequences": max_running and min(max_running, COUNT_LIMIT),
        "completion_tokens": facts.completion_tokens,
        "abort_lag": facts.abort_lag,
    }
    return [
        {
            "url": target.url,
            "server_name": target.server_name,
            "rank": rank if len(facts.ranks) > 1 else None,
            "tokenizes": facts.tokenizes,
            "api_key": target.api_key,
            "roots": str(target.roots) if target.roots else None,
            "spec": spec | {"name": name},
        }
        for rank, name in rank_names(target.url, facts).items()
    ]
