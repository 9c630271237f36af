"""Keeps up with a Service's EndpointSlices: lists them once, then watches for changes from that version."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from typing import Any

import httpx

from kvgate._discovery.k8s.api_server import ApiServer, VersionGone
from kvgate._discovery.k8s.slices import Slices
from kvgate._discovery.source import Outage, Source, Unavailable, Update
from kvgate._support.connection_errors import explain

#: The time from the start of one watch or failed list to the start of the next doubles between these bounds.
MIN_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 8.0
_MAX_QUOTED_CHARS = 200


async def watch(source: Source, report: Callable[[Update], None]) -> None:
    """Reports the replicas after each change, and an outage after each failure, until cancelled."""
    watcher, interval = _Watcher(source, report), MIN_RETRY_SECONDS
    while True:
        began = time.monotonic()
        await watcher.follow_one_watch()
        lasted = time.monotonic() - began
        if lasted > MAX_RETRY_SECONDS:
            interval = MIN_RETRY_SECONDS
        # The jitter keeps gateways from all returning to a restarted server at once.
        await asyncio.sleep(max(0, interval * random.uniform(0.5, 1) - lasted))
        interval = min(2 * interval, MAX_RETRY_SECONDS)


class _Watcher:
    """A copy of the Service's slices, and the version of the server's state that it reflects."""

    def __init__(self, source: Source, report: Callable[[Update], None]) -> None:
        self._source = source
        self._report = report
        self._server = ApiServer(source)
        self._slices = Slices(source)
        #: The `resourceVersion` at which the next watch resumes, or `None` if a list must come first.
        self._version: str | None = None

    async def follow_one_watch(self) -> None:
        """Returns when the watch ends or anything fails. No reply, however odd, may end discovery."""
        try:
            if self._version is None:
                self._version = await self._list()
            async with contextlib.aclosing(self._server.watch_slices(self._version)) as events:
                async for event in events:
                    self._apply(event)
        except VersionGone:
            self._version = None
        except Exception as error:
            # Any failure leads to a new list. A server that was restored from a backup would accept our
            # version, and never send the changes that it has lost.
            self._version = None
            self._report(Outage(_describe(error)))

    async def _list(self) -> str:
        """Replaces the slices, and returns their version."""
        listing = await self._server.list_slices()
        self._slices = Slices(self._source)
        for item in listing["items"] or []:
            self._slices.put(item)
        version: str = listing["metadata"]["resourceVersion"]
        self._report(self._slices.replicas())
        return version

    def _apply(self, event: dict[str, Any]) -> None:
        item = event["object"]
        self._version = item["metadata"]["resourceVersion"]
        # A bookmark only moves the version on, so that a quiet Service's version does not expire.
        if event["type"] == "BOOKMARK":
            return
        if event["type"] == "DELETED":
            self._slices.drop(item)
        else:
            self._slices.put(item)
        self._report(self._slices.replicas())


def _describe(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, httpx.HTTPError | OSError):
        return f"no answer from the API server: {explain(error) or 'the connection broke'}"
    quoted = str(error)[:_MAX_QUOTED_CHARS]
    return f"the API server's reply is not understood: {type(error).__name__}: {quoted}"
