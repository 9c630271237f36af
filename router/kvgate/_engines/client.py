"""The HTTP client with which the control plane and doctor question one replica."""

import contextlib
import functools
import json
import math
import re
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

MAX_REPLY_BYTES = 16 << 20


class UnexpectedReply(Exception):
    """The server answered, but with an error status, or with a body that this engine would not send."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Reads bounded replies from one replica.

    Each method raises `httpx.HTTPError` or `TimeoutError` if the replica does not answer, and
    `UnexpectedReply` if its answer is unusable.
    """

    def __init__(self, http: httpx.AsyncClient, server_name: str | None = None) -> None:
        self._http = http
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        #: By path. Building a request is a sixth of the CPU cost of sending it, and the same few GET
        #: requests are sent every second, so each is built once.
        self._get_requests: dict[str, httpx.Request] = {}

    async def fetch(self, path: str, body: bytes | None = None) -> bytes:
        """Sends a GET, or a POST if there is a `body`, and returns the reply's body."""
        reply = await self._http.send(self._request(path, body), stream=True)
        async with contextlib.aclosing(reply):
            content = bytearray()
            async for chunk in reply.aiter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise UnexpectedReply(f"{path} is over {MAX_REPLY_BYTES} bytes")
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
        """Scrapes `/metrics`, and returns the finite samples of the metrics with these names."""
        page = await self.fetch("/metrics")
        # The page is about 90 kB and is read every second, so only the wanted lines go to the parser.
        wanted = b"".join(_lines_of(names).findall(b"\n" + page)).decode(errors="replace")
        try:
            families = text_string_to_metric_families(wanted)
            return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]
        except (ValueError, IndexError):
            raise UnexpectedReply("/metrics is not Prometheus text") from None

    def _request(self, path: str, body: bytes | None) -> httpx.Request:
        if body:
            headers = {"content-type": "application/json"}
            return self._http.build_request(
                "POST", path, content=body, headers=headers, extensions=self._extensions
            )
        if path not in self._get_requests:
            self._get_requests[path] = self._http.build_request("GET", path, extensions=self._extensions)
        return self._get_requests[path]


@functools.lru_cache(maxsize=16)
def _lines_of(metric_names: tuple[str, ...]) -> re.Pattern[bytes]:
    """Matches a sample of any of these metrics, with the line break before it.

    A pattern that begins with a literal is searched for several times faster than one that begins with `^`.
    """
    any_name = "|".join(map(re.escape, metric_names))
    # A metric's name is followed by its labels or by a space.
    return re.compile(f"\\n(?:{any_name})[{{ ].*".encode())
