"""Serves the Rust handler under an ASGI server. No request or reply is looked at here."""

import asyncio
import itertools
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from kvgate._core import Bridge, Call, Gateway


class ReplyCut(Exception):
    """The backend's reply broke off. Raising makes every ASGI server drop the connection."""


class Relay:
    """Made inside a running event loop, and bound to it."""

    def __init__(self, gateway: Gateway) -> None:
        self._bridge = Bridge(gateway)
        self._ids = itertools.count()
        self._news: dict[int, asyncio.Event] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._bridge.fileno(), self._wake)

    def close(self) -> None:
        self._loop.remove_reader(self._bridge.fileno())
        for news in self._news.values():
            news.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        target = quote(scope["path"].removeprefix(scope.get("root_path", "")) or "/").encode()
        if query := scope["query_string"]:
            target += b"?" + quote(query, safe="!$&'()*+,/:;=?@[]%").encode()
        number = next(self._ids)
        call = self._bridge.start(number, scope["method"], target, scope["headers"])
        self._news[number] = news = asyncio.Event()
        listener = self._loop.create_task(_listen(receive, call))
        try:
            done = False
            while not done:
                await news.wait()
                news.clear()
                head, body, done, cut = call.take()
                if head is not None:
                    await send({"type": "http.response.start", "status": head[0], "headers": head[1]})
                if body or done:
                    await send({"type": "http.response.body", "body": body, "more_body": not done})
                if cut:
                    if listener.done():
                        return listener.result()
                    raise ReplyCut
        finally:
            call.close()
            listener.cancel()
            del self._news[number]

    def _wake(self) -> None:
        for number in self._bridge.ready():
            if (news := self._news.get(number)) is not None:
                news.set()


async def _listen(receive: Receive, call: Call) -> None:
    """Passes the body on, and then waits for the client to leave."""
    try:
        while (message := await receive())["type"] == "http.request":
            call.push(message.get("body", b""), message.get("more_body", False))
    finally:
        call.close()
