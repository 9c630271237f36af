"""The two requests that discovery makes of the API server, each bounded in time and in size."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Any

import httpx

from kvgate._discovery.k8s.credentials import Credentials
from kvgate._discovery.source import Source, Unavailable

#: The server is asked to end each watch after this long. A watch that outlasts it is on a dead connection,
#: which would otherwise look just like a quiet Service.
WATCH_SECONDS = 30
#: The time allowed for a list, and for a watch to end after `WATCH_SECONDS`.
ANSWER_SECONDS = 10.0
#: The largest list, and the largest event of a watch.
MAX_MESSAGE_BYTES = 16 << 20
_MAX_QUOTED_CHARS = 300


class VersionGone(Exception):
    """The server no longer has the changes since the version that a watch named."""


class ApiServer:
    """Reads the EndpointSlices of one Service, which takes only the rights to list and to watch them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._credentials = Credentials()

    async def list_slices(self) -> Any:
        async with self._get({}, ANSWER_SECONDS) as reply:
            if not reply.is_success:
                raise self._refusal(reply.status_code, await _read_status(reply))
            return json.loads(await _read_body(reply))

    async def watch_slices(self, version: str) -> AsyncGenerator[dict[str, Any], None]:
        """The events after `version`, until the server ends the watch. An `ERROR` event is raised."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
        }
        async with self._get(query, WATCH_SECONDS + ANSWER_SECONDS) as reply:
            if reply.status_code == HTTPStatus.GONE:
                raise VersionGone
            if not reply.is_success:
                raise self._refusal(reply.status_code, await _read_status(reply))
            async for line in _read_lines(reply):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    status = event["object"]
                    if status.get("code") == HTTPStatus.GONE:
                        raise VersionGone
                    raise self._refusal(status.get("code"), status)
                yield event

    @contextlib.asynccontextmanager
    async def _get(self, query: dict[str, Any], limit_seconds: float) -> AsyncIterator[httpx.Response]:
        access = await self._credentials.load()
        async with (
            asyncio.timeout(limit_seconds),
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
            if reply.status_code == HTTPStatus.UNAUTHORIZED:
                self._credentials.note_refused()
            yield reply

    def _refusal(self, code: object, status: dict[str, Any]) -> Unavailable:
        reason = str(status.get("message", ""))[:_MAX_QUOTED_CHARS]
        message = f"the API server answered {code} {reason}".strip()
        if code == HTTPStatus.FORBIDDEN:
            message += f". Allow list and watch of endpointslices in the namespace {self._source.namespace}"
        return Unavailable(message)


async def _read_status(reply: httpx.Response) -> dict[str, Any]:
    """The `Status` object in an error reply. A proxy's error page has none."""
    try:
        return dict(json.loads(await _read_body(reply)))
    except (ValueError, TypeError):
        return {}


async def _read_body(reply: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in reply.aiter_bytes():
        body += chunk
        _check_size(body)
    return body


async def _read_lines(reply: httpx.Response) -> AsyncIterator[bytearray]:
    """Like httpx's `aiter_lines`, which would buffer a line of any length."""
    rest = bytearray()
    async for chunk in reply.aiter_bytes():
        rest += chunk
        _check_size(rest)
        if b"\n" in chunk:
            *lines, rest = rest.split(b"\n")
            for line in filter(None, lines):
                yield line


def _check_size(buffer: bytearray) -> None:
    if len(buffer) > MAX_MESSAGE_BYTES:
        raise Unavailable(f"the API server sent over {MAX_MESSAGE_BYTES} bytes at once")
