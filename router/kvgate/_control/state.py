"""The gateway's state, for `/admin/backends` and the metrics."""

from collections.abc import Iterable
from typing import Any

from kvgate._control.backend_config import cost_in_force
from kvgate._control.replica import Replica
from kvgate._engines.load import Load


def describe_fleet(snapshot: dict[str, Any], replicas: Iterable[Replica]) -> dict[str, Any]:
    """The core's snapshot, with what the control plane knows added to each backend."""
    ledgers = {ledger["name"]: ledger for ledger in snapshot["backends"]}
    backends = [
        _describe(replica, rank, ledgers.get(name) or {"name": name, "healthy": False})
        for replica in replicas
        for rank, name in replica.names.items()
    ]
    return snapshot | {"backends": backends}


def _describe(replica: Replica, rank: int, ledger: dict[str, Any]) -> dict[str, Any]:
    facts, target, load = replica.facts, replica.target, replica.reading.loads.get(rank, Load())
    cost, problem = cost_in_force(target, facts), replica.problem
    if problem is None and not ledger["healthy"] and not replica.draining:
        problem = (
            "ejected, since its requests fail" if ledger.get("ejected") else "a request could not connect"
        )
    in_tokens = {
        name: round(ledger[name] / cost.scale)
        for name in ("kv_budget_tokens", "kv_lease_tokens", "in_flight_tokens")
        if ledger.get(name) is not None
    }
    return (ledger | in_tokens) | {
        "url": target.url,
        "problem": problem,
        "draining": replica.draining,
        "engine": facts.engine,
        "models": [card["id"] for card in replica.cards],
        "context_tokens": facts.context,
        "kv_capacity_tokens": target.kv_tokens or facts.kv_tokens,
        "kv_capacity_source": "setting" if target.kv_tokens else facts.kv_source,
        "kv_cost": cost.kind,
        "engine_kv_usage": load.kv_usage,
        "engine_running_requests": load.running,
        "engine_waiting_requests": load.waiting,
        "engine_preemptions": load.preemptions,
        "engine_prompt_tokens": load.prompt_tokens,
        "engine_cached_tokens": load.cached_tokens,
    }
