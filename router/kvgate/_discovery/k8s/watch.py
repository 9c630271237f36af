"""Lists and watches a Service's EndpointSlices, which needs no other right."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx

from kvgate._discovery.k8s.credentials import load_access
from kvgate._discovery.k8s.slices import Slices
from kvgate._discovery.source import Source, Unavailable, Update
from kvgate._support.connection_errors import explain

#: The server is asked to end each watch after this long. One that outlasts it is a dead connection, which
#: would otherwise look just like a quiet Service.
WATCH_SECONDS = 30
ANSWER_SECONDS = 10.0
#: The least and the most time from the start of one attempt to the start of the next.
FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 0.25, 8.0
#: For a list, or one event.
MAX_BYTES = 16 << 20


class _Gone(Exception):
    """The server no longer has the changes since our version."""


async def watch(source: Source, report: Callable[[Update], None]) -> None:
    watcher, pause = _Watcher(source, report), FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        try:
            await watcher.run_once()
        except Exception as error:
            # No reply, however odd, may end discovery. After any failure the list is read again, since a
            # server restored from a backup would accept our version and never send what it has lost.
            watcher.version = None
            if not isinstance(error, _Gone):
                report(_describe(error))
        lasted = time.monotonic() - began
        if lasted > LAST_PAUSE_SECONDS:
            pause = FIRST_PAUSE_SECONDS
        # Jittered, so that gateways do not all return to a restarted server at once.
        await asyncio.sleep(max(0, pause * random.uniform(0.5, 1) - lasted))
        pause = min(2 * pause, LAST_PAUSE_SECONDS)


class _Watcher:
    def __init__(self, source: Source, report: Callable[[Update], None]) -> None:
        #: Where the next watch resumes, or `None` if a list must come first.
        self.version: str | None = None
        self._source = source
        self._report = report
        self._slices = Slices(source)

    async def run_once(self) -> None:
        if self.version is None:
            await self._list()
        query = {
            "watch": "true",
            "resourceVersion": self.version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
        }
        async with asyncio.timeout(WATCH_SECONDS + ANSWER_SECONDS), self._get(query) as reply:
            async for line in _lines(reply):
                self._apply(json.loads(line))

    async def _list(self) -> None:
        async with asyncio.timeout(ANSWER_SECONDS), self._get({}) as reply:
            listing = json.loads(await _body(reply))
        self._slices = Slices(self._source)
        for item in listing["items"] or []:
            self._slices.put(item)
        self.version = listing["metadata"]["resourceVersion"]
        self._report(self._slices.replicas())

    def _apply(self, event: dict[str, Any]) -> None:
        kind, item = event["type"], event["object"]
        if kind == "ERROR":
            raise _Gone if item.get("code") == 410 else self._refusal(item.get("code"), item)
        self.version = item["metadata"]["resourceVersion"]
        if kind != "BOOKMARK":
            (self._slices.drop if kind == "DELETED" else self._slices.put)(item)
            self._report(self._slices.replicas())

    @contextlib.asynccontextmanager
    async def _get(self, query: dict[str, Any]) -> AsyncIterator[httpx.Response]:
        access = load_access()
        async with (
            httpx.AsyncClient(
                base_url=access.server,
                verify=access.tls,
                timeout=httpx.Timeout(ANSWER_SECONDS, read=None),
                # A proxy that is set for the internet does not lead to the cluster.
                trust_env=False,
            ) as http,
            http.stream(
                "GET",
                f"/apis/discovery.k8s.io/v1/namespaces/{self._source.namespace}/endpointslices",
                params={"labelSelector": f"kubernetes.io/service-name={self._source.name}"} | query,
                headers={"authorization": f"Bearer {access.token}"} if access.token else {},
                extensions={"sni_hostname": access.server_name} if access.server_name else {},
            ) as reply,
        ):
            if reply.status_code == 410 and query:
                raise _Gone
            if not reply.is_success:
                status = {}
                with contextlib.suppress(ValueError, TypeError):
                    status = dict(json.loads(await _body(reply)))
                raise self._refusal(reply.status_code, status)
            yield reply

    def _refusal(self, code: object, status: dict[str, Any]) -> Unavailable:
        message = f"the API server answered {code} {str(status.get('message', ''))[:300]}".strip()
        if code == 403:
            message += f". Allow list and watch of endpointslices in the namespace {self._source.namespace}"
        return Unavailable(message)


async def _body(reply: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in reply.aiter_bytes():
        body += chunk
        _check_size(body)
    return body


async def _lines(reply: httpx.Response) -> AsyncIterator[bytearray]:
    """httpx's own would buffer a line of any length."""
    rest = bytearray()
    async for chunk in reply.aiter_bytes():
        rest += chunk
        _check_size(rest)
        if b"\n" in chunk:
            *lines, rest = rest.split(b"\n")
            for line in filter(None, lines):
                yield line


def _check_size(buffer: bytearray) -> None:
    if len(buffer) > MAX_BYTES:
        raise Unavailable(f"the API server sent over {MAX_BYTES} bytes at once")


def _describe(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, httpx.HTTPError | OSError):
        return f"no answer from the API server: {explain(error) or 'the connection broke'}"
    return f"the API server's reply is not understood: {type(error).__name__}: {str(error)[:200]}"
