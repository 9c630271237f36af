"""Finds the engines that a URL stands for."""

import asyncio
import contextlib
import ipaddress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx

from kvgate._doctor.findings import Cause, Diagnosis, Finding, Stage
from kvgate._doctor.live.subjects import ANSWER_SECONDS, NO_ANSWER, Engine, Target, ThroughGateway
from kvgate._doctor.setup import Setup, printable
from kvgate._engines.client import Client, UnexpectedReply
from kvgate._engines.parsing import as_objects
from kvgate._support.errors import UserError
from kvgate._support.values import normalize_url


@dataclass
class Found:
    targets: list[Target] = field(default_factory=list)
    #: Replicas that the gateway has out of service.
    down: list[Diagnosis] = field(default_factory=list)
    #: The gateway's own path, if no target's load takes it.
    gateway: Target | None = None


def refusal(url: str, status: int, has_key: bool) -> UserError:
    advice = "It does not take the key given with --api-key." if has_key else "Give its key with --api-key."
    return UserError(f"{url} answered {status}. {advice}")


async def discover(url: str, key: str | None, stack: contextlib.AsyncExitStack) -> Found:
    async def connect(base: str) -> httpx.AsyncClient:
        http = httpx.AsyncClient(
            base_url=base,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=ANSWER_SECONDS,
            # As for the gateway: no proxy, and without TLS no roots to load.
            trust_env=False,
            verify=False,
            # Engines close idle connections, and a reset from reusing one would look like a crash.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        return await stack.enter_async_context(http)

    http = await connect(url)
    try:
        rows, guarded = await _backends(http)
        if rows is None:
            engine = await Engine.at(url, http)
            if engine.facts.kv_tokens is None:
                engine.notes.append("It does not tell its KV pool's size, so a small pool may go unnoticed.")
                if guarded:
                    engine.notes.append(
                        f"If it is a gateway, {refusal('/admin/backends', guarded, bool(key))}"
                    )
            return Found([engine])
    except UnexpectedReply as error:
        if error.status in (401, 403):
            raise refusal(url, error.status, bool(key)) from None
        state = "is not ready" if error.status >= 500 else "is not an engine or a kvgate gateway"
        raise UserError(f"{url} {state}: {error}.") from None
    except (httpx.HTTPError, TimeoutError):
        raise UserError(
            f"nothing answers at {url}. If the engine died or never started, give its log: --log FILE"
        ) from None

    found = Found()
    hidden: dict[str, list[dict[str, Any]]] = {}
    for address in dict.fromkeys(str(row.get("url")) for row in rows):
        ranks = [row for row in rows if str(row.get("url")) == address]
        model = _model(ranks[0])
        if not any(row.get("healthy") for row in ranks):
            found.down.append(_down(address, ranks[0]))
            continue
        # Straight to each engine if possible: the gateway would pick the replica, and hold back the load.
        with contextlib.suppress(*NO_ANSWER, UserError, ValueError):
            if _means_the_same_here(address, url):
                engine = await Engine.at(normalize_url(address), await connect(normalize_url(address)))
                if engine.model == model or not model:
                    found.targets.append(engine)
                    continue
        hidden.setdefault(model, []).extend(ranks)
    for model, ranks in hidden.items():
        target = ThroughGateway(url, http, model, ranks)
        names = ", ".join(dict.fromkeys(printable(str(row.get("url"))) for row in ranks))
        target.notes.append(
            f"The load went through the gateway, as doctor cannot reach or sign in to {names}. The pool is "
            "their sum, and the gateway chose the replicas. Run doctor beside each engine to test it alone."
        )
        found.targets.append(target)
    if found.targets and not hidden:
        model = found.targets[0].model
        found.gateway = ThroughGateway(
            url, http, model, [r for r in rows if _model(r) == model and r.get("healthy")]
        )
        found.gateway.setup = Setup("kvgate")
    return found


async def _backends(http: httpx.AsyncClient) -> tuple[list[dict[str, Any]] | None, int | None]:
    """A gateway's replicas, or else the status with which it refused to list them."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return as_objects((await Client(http).json("/admin/backends")).get("backends")) or None, None
    except UnexpectedReply as error:
        return None, error.status if error.status in (401, 403) else None


def _model(row: dict[str, Any]) -> str:
    models = row.get("models")
    return str(models[0]) if isinstance(models, list) and models else ""


def _down(address: str, row: dict[str, Any]) -> Diagnosis:
    message = "the gateway has this replica out of service, so it got no load."
    finding = Finding(
        Cause.OTHER, Stage.SERVING, message, printable(str(row.get("problem") or "")), certain=False
    )
    setup = Setup(printable(str(row.get("engine", "unknown"))), model=printable(_model(row)) or None)
    return Diagnosis(printable(address), setup, [finding])


def _means_the_same_here(backend: str, gateway: str) -> bool:
    """A remote gateway's 127.0.0.1 is not ours, and what listens there must get neither load nor key."""
    return _is_local(gateway) or not _is_local(backend)


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
