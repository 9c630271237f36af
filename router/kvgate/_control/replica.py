"""Keeps up with one engine: whether it is there, what it serves and can hold, and how busy it is."""

import asyncio
import contextlib
import functools
import logging
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from kvgate._control.backend_config import Target, backend_configs, rank_names
from kvgate._control.calibration import calibrate
from kvgate._core import Gateway
from kvgate._core_types.config import BackendConfig, EngineLoad
from kvgate._engines.client import Client, UnexpectedReply
from kvgate._engines.detection import detect, list_models
from kvgate._engines.facts import Facts
from kvgate._engines.interface import EngineApi
from kvgate._engines.load import Reading
from kvgate._engines.parsing import COUNT_LIMIT
from kvgate._support.connection_errors import explain, is_connection_refused

log = logging.getLogger("kvgate")

POLL_SECONDS = 1.0
#: Adapters come and go while an engine runs.
MODELS_SECONDS = 5.0
#: An engine in a long prefill answers slowly.
ANSWER_SECONDS = 5.0
TIMEOUTS_TO_FAIL = 3
_NO_ANSWER = (httpx.HTTPError, TimeoutError)


class Replica:
    """`changed` is called when `configs` has something new to say."""

    def __init__(self, target: Target, gateway: Gateway, changed: Callable[[], None]) -> None:
        self.target = target
        self.facts = Facts()
        self.cards: list[dict[str, Any]] = []
        self.reading = Reading()
        #: Why it cannot take requests, or `None` if it can.
        self.problem: str | None = "not reached yet"
        self.draining = False
        self.looked = asyncio.Event()
        self._gateway = gateway
        self._changed = changed
        self._engine_api: EngineApi | None = None
        self._has_served = False
        self._started: float | None = None
        self._listed_at = 0.0
        self._timeouts = 0
        self._may_have_changed = True

    @property
    def names(self) -> dict[int, str]:
        return rank_names(self.target.url, self.facts)

    def configs(self) -> list[BackendConfig]:
        return backend_configs(self.target, self.facts, self.cards) if self._has_served else []

    def tell_health(self) -> None:
        for name in self.names.values():
            self._gateway.set_healthy(name, self.problem is None and not self.draining)

    async def watch(self) -> None:
        while True:
            target = self.target
            try:
                async with _connect(target) as http:
                    client = Client(http, target.server_name)
                    while self.target is target:
                        await self._look(client)
                        self.looked.set()
                        await asyncio.sleep(POLL_SECONDS)
            except Exception as error:
                # No reply, however odd, may end the watch and leave the backend in its last state.
                self._fail(f"cannot be watched: {error!r}")
                self.looked.set()
                await asyncio.sleep(POLL_SECONDS)

    async def _look(self, client: Client) -> None:
        try:
            # httpx's timeout is for each read, which a trickle would never reach.
            async with asyncio.timeout(6 * ANSWER_SECONDS):
                if self._may_have_changed or time.monotonic() - self._listed_at > MODELS_SECONDS:
                    await self._discover(client)
                await self._probe(client)
        except UnexpectedReply as error:
            self._fail(str(error))
        except _NO_ANSWER as error:
            if not self._is_merely_busy(error):
                self._fail(f"no answer: {explain(error)}")
                if is_connection_refused(error):
                    self._note_restart()
            else:
                await self._scrape(client)
        else:
            self._timeouts = 0
            await self._serve(client)
            await self._scrape(client)

    def _is_merely_busy(self, error: Exception) -> bool:
        if isinstance(error, httpx.ConnectError) or self.problem is not None:
            return False
        silences = [self._gateway.silent_seconds(name) for name in self.names.values()]
        generates = any(silence is not None and silence < 2 * ANSWER_SECONDS for silence in silences)
        self._timeouts = 0 if generates else self._timeouts + 1
        return self._timeouts < TIMEOUTS_TO_FAIL

    async def _discover(self, client: Client) -> None:
        try:
            cards = await list_models(client)
        except UnexpectedReply as error:
            if error.status in (401, 403) and self.target.api_key is not None:
                raise UnexpectedReply(f"it refuses the key that is set for it ({error})") from None
            if error.status >= 500:
                raise
            # One that will not list its models is tried with any, and with the client's own key.
            cards = self.cards if error.status in (408, 429) else []
            if error.status in (401, 403) and self._may_have_changed:
                log.warning("%s wants a key to say what it serves. Set --backend-api-key.", self.target.url)
        engine_api, facts = self._engine_api, self.facts
        is_other_model = _base(cards) != _base(self.cards)
        if self._may_have_changed or is_other_model or facts.kv_tokens is None:
            found = await detect(client, cards)
            # Metrics that fail for a while must not lift the cap.
            if found[1].kv_tokens or not facts.kv_tokens or is_other_model:
                engine_api, facts = found
        if facts.unusable:
            raise UnexpectedReply(facts.unusable)
        before, is_news = self.configs(), facts != self.facts or is_other_model
        self._engine_api, self.facts, self.cards = engine_api, facts, cards
        self._listed_at, self._may_have_changed = time.monotonic(), False
        if self.configs() != before:
            self._changed()
            if is_news:
                await self._introduce(client)

    async def _probe(self, client: Client) -> None:
        try:
            await client.fetch(self.facts.probe_path)
        except UnexpectedReply as error:
            # A server without this route has still shown that it is there.
            if error.status >= 500:
                raise

    async def _serve(self, client: Client) -> None:
        problem, self.problem = self.problem, None
        if not self._has_served:
            self._has_served = True
            try:
                self._changed()
            except ValueError:
                # The relay takes all replicas or none, so one that it refuses would block every later change.
                self._has_served, self.problem = False, problem
                raise
            await self._introduce(client)
        elif problem is not None:
            log.info("%s is back", self.target.url)
        # Said every time, since the relay takes a backend out by itself when it cannot connect.
        self.tell_health()
        self.looked.set()

    async def _introduce(self, client: Client) -> None:
        facts, model = self.facts, _base(self.cards)
        tokens = self.target.kv_tokens or facts.kv_tokens
        capacity = f"{tokens:,} KV tokens" if tokens else "unknown KV capacity, so no cap (set --kv-tokens)"
        ranks = f" on each of {len(facts.ranks)} ranks" if len(facts.ranks) > 1 else ""
        log.info(
            "%s: %s engine, %s, %s%s", self.target.url, facts.engine, model or "any model", capacity, ranks
        )
        if self._engine_api is not None and facts.tokenizes and model:
            with contextlib.suppress(UnexpectedReply, *_NO_ANSWER):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await calibrate(client, self._gateway, model)

    async def _scrape(self, client: Client) -> None:
        """A failure here changes nothing but what is known: the ledger carries on alone."""
        reading = Reading()
        if self._engine_api is not None:
            with contextlib.suppress(UnexpectedReply, *_NO_ANSWER):
                async with asyncio.timeout(2 * ANSWER_SECONDS):
                    reading = await self._engine_api.read(client)
        self.reading = reading
        if reading.started is not None:
            if self._started is not None and abs(reading.started - self._started) > 1e-3:
                log.info("%s has restarted", self.target.url)
                self._note_restart()
            self._started = reading.started
        for rank, name in self.names.items():
            if (load := reading.loads.get(rank)) is not None:
                report: EngineLoad = {
                    "running": load.running and min(load.running, COUNT_LIMIT),
                    "waiting": load.waiting and min(load.waiting, COUNT_LIMIT),
                    "kv_usage": load.kv_usage and min(load.kv_usage, 1.0),
                    "preemptions": load.preemptions,
                    "generated_tokens": load.generated_tokens,
                }
                self._gateway.report_load(name, report)

    def _note_restart(self) -> None:
        self._started, self._may_have_changed = None, True
        for name in self.names.values():
            self._gateway.report_restart(name)

    def _fail(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s is out of service: %s", self.target.url, problem)
        self.problem, self.reading, self._may_have_changed = problem, Reading(), True
        self.tell_health()


def _connect(target: Target) -> httpx.AsyncClient:
    headers = {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    if target.server_name:
        headers["host"] = httpx.URL(target.url).copy_with(host=target.server_name).netloc.decode()
    return httpx.AsyncClient(
        base_url=target.url,
        headers=headers,
        timeout=ANSWER_SECONDS,
        # The relay uses no proxy, so neither may the probes.
        trust_env=False,
        verify=_trust(target.roots, target.roots.stat().st_mtime_ns if target.roots else 0),
        limits=httpx.Limits(keepalive_expiry=3),
    )


@functools.lru_cache(maxsize=4)
def _trust(roots: Path | None, _modified: int) -> ssl.SSLContext:
    """Shared until the file changes, since a set of roots takes a megabyte. Without any it trusts no one."""
    return ssl.create_default_context(cafile=roots) if roots else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _base(cards: list[dict[str, Any]]) -> str | None:
    return cards[0]["id"] if cards else None
