"""What every adapter finds out, and the client that it asks with."""

import contextlib
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

REPLY_LIMIT = 16 << 20
MAX_RANKS = 1024
COUNT_LIMIT = 2**32 - 1


class UnexpectedReply(Exception):
    """The server answered, but not as this engine would."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Asks one engine. Raises `httpx.HTTPError` or `TimeoutError` if it does not answer."""

    def __init__(self, http: httpx.AsyncClient, server_name: str | None = None) -> None:
        self._http = http
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        #: Building a request is a sixth of its cost, and the same few are sent every second.
        self._gets: dict[str, httpx.Request] = {}

    async def fetch(self, path: str, body: bytes | None = None) -> bytes:
        reply = await self._http.send(self._request(path, body), stream=True)
        async with contextlib.aclosing(reply):
            content = bytearray()
            async for chunk in reply.aiter_bytes():
                content += chunk
                if len(content) > REPLY_LIMIT:
                    raise UnexpectedReply(f"{path} is over {REPLY_LIMIT} bytes")
        if not reply.is_success:
            raise UnexpectedReply(f"{path} answered {reply.status_code}", reply.status_code)
        return bytes(content)

    async def json(self, path: str, body: bytes | None = None) -> dict[str, Any]:
        try:
            document = json.loads(await self.fetch(path, body))
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise UnexpectedReply(f"{path} is not a JSON object")
        return document

    async def metrics(self, *names: str) -> list[Sample]:
        """The samples with these names. Parsing all of an engine's 90 kB every second would cost far more."""
        lines = (await self.fetch("/metrics")).decode(errors="replace").splitlines()
        starts = tuple(name + end for name in names for end in "{ ")
        try:
            families = text_string_to_metric_families("\n".join(x for x in lines if x.startswith(starts)))
            return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]
        except (ValueError, IndexError):
            raise UnexpectedReply("/metrics is not Prometheus text") from None

    def _request(self, path: str, body: bytes | None) -> httpx.Request:
        if body:
            headers = {"content-type": "application/json"}
            return self._http.build_request(
                "POST", path, content=body, headers=headers, extensions=self._extensions
            )
        if path not in self._gets:
            self._gets[path] = self._http.build_request("GET", path, extensions=self._extensions)
        return self._gets[path]


def explain(error: BaseException) -> str:
    """httpx says "All connection attempts failed"; the reason is at the end of the chain."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ConnectionRefusedError):
            return "Connection refused"
        if isinstance(inner, OSError) and inner.strerror:
            return inner.strerror
        inner = (
            inner.exceptions[0] if isinstance(inner, ExceptionGroup) else inner.__cause__ or inner.__context__
        )
    return "timed out" if isinstance(error, httpx.TimeoutException | TimeoutError) else str(error)


def whole(value: Any, least: int = 1) -> int | None:
    """A count from an engine, or `None` for whatever else it put there: vLLM writes unset as `"None"`."""
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if least <= number < 2**53 else None


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


@dataclass(frozen=True)
class Cost:
    """A sequence takes, in blocks, `fixed + windowed x blocks(min(len, window)) + linear x blocks(len)`."""

    kind: str = "linear"
    fixed: int = 0
    windowed: int = 0
    window: int = 0
    linear: int = 1
    is_bound: bool = False
    #: The pool's blocks x their size, for each token of the capacity that the engine states.
    scale: float = 1


@dataclass(frozen=True)
class Facts:
    """What stays the same while an engine runs. Capacities are for each data-parallel rank."""

    engine: str = "unknown"
    ranks: tuple[int, ...] = (0,)
    kv_tokens: int | None = None
    kv_source: str = "unknown"
    #: The part of `kv_tokens` that no request can use.
    held_back: int = 0
    block: int = 16
    cost: Cost = Cost()
    #: How many times its KV capacity it can remember: 0 with no prefix cache, more with one in host memory.
    cache_ratio: float = 1
    shares_prefixes: bool = True
    context: int | None = None
    max_prompt: int | None = None
    max_running: int | None = None
    #: The output limit that it gives a completion that names none.
    completion_tokens: int | None = None
    #: Seconds until it notices that a client has left: streamed, and not.
    abort_lag: tuple[float, float] = (0.1, 0.1)
    probe_path: str = "/health"
    #: Whether it has `/tokenize` as vLLM and SGLang do.
    tokenizes: bool = True
    #: Why it cannot be a backend.
    unusable: str | None = None


@dataclass
class Load:
    """One rank at one moment. What the engine does not report is `None`."""

    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    preemptions: int | None = None
    generated_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass
class Reading:
    #: When the engine's process started. A change means that its cache is gone.
    started: float | None = None
    loads: dict[int, Load] = field(default_factory=dict)

    def add(self, samples: list[Sample], fields: dict[str, str], rank_label: str) -> None:
        """Sums the samples into the `Load` fields that `fields` gives for their names."""
        for sample in samples:
            if sample.name == "process_start_time_seconds":
                self.started = self.started or sample.value
            elif sample.name in fields and (value := whole(sample.value, 0)) is not None:
                load = self.loads.setdefault(whole(sample.labels.get(rank_label), 0) or 0, Load())
                name = fields[sample.name]
                setattr(
                    load, name, (getattr(load, name) or 0) + (sample.value if name == "kv_usage" else value)
                )


@dataclass(frozen=True)
class Adapter:
    """Both functions raise `UnexpectedReply` if the server is not this engine, or hides what they need."""

    #: The `owned_by` of its model cards.
    owner: str
    describe: Callable[[Client, list[dict[str, Any]]], Awaitable[Facts]]
    read: Callable[[Client], Awaitable[Reading]]
