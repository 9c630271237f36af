"""What load can be sent to and watched: an engine, or the engines behind a gateway."""

import asyncio
import contextlib
import dataclasses
from abc import ABC, abstractmethod
from typing import Any

import httpx

from kvgate._doctor.setup import Setup, printable
from kvgate._engines.client import Client, UnexpectedReply
from kvgate._engines.detection import detect, list_models
from kvgate._engines.facts import Facts
from kvgate._engines.interface import EngineApi
from kvgate._engines.load import Load
from kvgate._engines.parsing import as_count, as_objects
from kvgate._support.errors import UserError

#: An engine in a long prefill answers slowly.
ANSWER_SECONDS = 10.0
NO_ANSWER = (httpx.HTTPError, TimeoutError, UnexpectedReply)


class Target(ABC):
    #: Seconds by which its counters may trail the engine.
    lag = 0.0

    def __init__(self, name: str, http: httpx.AsyncClient, model: str, facts: Facts, setup: Setup) -> None:
        self.name = name
        self.http = http
        self.model = model
        self.facts = facts
        self.setup = setup
        self.notes: list[str] = []
        self._client = Client(http)

    async def load(self) -> Load:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await self._load()
        except NO_ANSWER:
            return Load()

    async def has_died(self) -> bool:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await self._has_died()
        except (httpx.TimeoutException, TimeoutError):
            return False
        except httpx.HTTPError:
            return True
        except UnexpectedReply as error:
            return error.status >= 500

    @abstractmethod
    async def _load(self) -> Load: ...

    @abstractmethod
    async def _has_died(self) -> bool: ...


class Engine(Target):
    engine_api: EngineApi | None = None

    @classmethod
    async def at(cls, url: str, http: httpx.AsyncClient) -> "Engine":
        """Raises one of `NO_ANSWER` if there is none."""
        client = Client(http)
        async with asyncio.timeout(3 * ANSWER_SECONDS):
            cards = await list_models(client)
            if not cards:
                raise UserError(f"{url} lists no model at /v1/models.")
            engine_api, facts = await detect(client, cards)
            setup = Setup(facts.engine, model=printable(cards[0]["id"]), kv_tokens=facts.kv_tokens)
            await _learn_settings(client, setup)
        setup.context = as_count(cards[0].get("max_model_len")) or setup.context or facts.context
        setup.max_running = facts.max_running or setup.max_running
        engine = cls(url, http, cards[0]["id"], facts, setup)
        engine.engine_api = engine_api
        if len(facts.ranks) > 1:
            # Each rank has its own pool, and load that is spread over them would test none.
            http.headers["x-data-parallel-rank"] = str(facts.ranks[0])
            engine.notes.append(
                f"Only the first of its {len(facts.ranks)} data-parallel ranks took the load."
            )
        return engine

    async def _load(self) -> Load:
        if self.engine_api is None:
            return Load()
        return (await self.engine_api.read(self._client)).loads.get(self.facts.ranks[0], Load())

    async def _has_died(self) -> bool:
        await self._client.fetch(self.facts.probe_path)
        return False


async def _learn_settings(client: Client, setup: Setup) -> None:
    async def document(path: str) -> dict[str, Any]:
        try:
            return await client.json(path)
        except UnexpectedReply:
            return {}

    if setup.engine == "sglang":
        info = await document("/server_info") or await document("/get_server_info")
        setup.learn(info)
        graphs = _section(_section(info, "cuda_graph_config"), "decode")
        setup.graph_batch = as_count(graphs.get("max_bs")) or setup.graph_batch
        setup.cuda_graphs = False if graphs.get("backend") == "disabled" else setup.cuda_graphs
    elif setup.engine == "vllm":
        setup.learn(await document("/version"))
        with contextlib.suppress(UnexpectedReply):
            for sample in await client.metrics("vllm:cache_config_info"):
                setup.learn(sample.labels)
        # It has this route only in its development mode.
        config = _section(await document("/server_info?config_format=json"), "vllm_config")
        for name in ("model_config", "scheduler_config", "parallel_config"):
            setup.learn(_section(config, name))


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name)
    return section if isinstance(section, dict) else {}


class ThroughGateway(Target):
    """Replicas of one model, known only by what the gateway says of them."""

    # The gateway asks its replicas once a second.
    lag = 1.5

    def __init__(self, url: str, http: httpx.AsyncClient, model: str, rows: list[dict[str, Any]]) -> None:
        contexts = [as_count(row.get("context_tokens")) for row in rows]
        pools = [as_count(row.get("kv_capacity_tokens")) or 0 for row in rows]
        context = min(filter(None, contexts), default=None)
        engines = {printable(str(row.get("engine"))) for row in rows}
        setup = Setup(
            engines.pop() if len(engines) == 1 else "unknown", model=printable(model), context=context
        )
        setup.kv_tokens = sum(pools) if all(pools) else None
        longest = min(filter(None, [context, *pools]), default=None)
        super().__init__(url, http, model, Facts(kv_tokens=setup.kv_tokens, context=longest), setup)
        self._names = [row.get("name") for row in rows]

    async def _rows(self) -> list[dict[str, Any]]:
        rows = as_objects((await self._client.json("/admin/backends")).get("backends"))
        return [row for row in rows if row.get("name") in self._names]

    async def _load(self) -> Load:
        rows = await self._rows()

        def total(name: str) -> int | None:
            counts = [count for row in rows if (count := as_count(row.get(f"engine_{name}"), 0)) is not None]
            return sum(counts) if counts else None

        usages = [usage for row in rows if isinstance(usage := row.get("engine_kv_usage"), int | float)]
        load = Load(total("running_requests"), total("waiting_requests"), max(usages, default=None))
        counters = {name: total(name) for name in ("preemptions", "prompt_tokens", "cached_tokens")}
        return dataclasses.replace(load, **counters)

    async def _has_died(self) -> bool:
        return not all(row.get("healthy") for row in await self._rows())
