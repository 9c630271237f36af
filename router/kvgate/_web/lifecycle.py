"""The life of one gateway."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope, Send

from kvgate._config.flags import load_settings
from kvgate._config.settings import Settings, arguments
from kvgate._control.fleet import Fleet
from kvgate._support.errors import UserError
from kvgate._web.asgi_bridge import Relay

log = logging.getLogger("kvgate")


class Service:
    """Starts with the server's lifespan, or on first use where there is none, as in a mounted app."""

    def __init__(self, settings: Settings) -> None:
        #: Readiness fails from when this is set.
        self.stopping = False
        self._settings = settings
        self._starting: asyncio.Task[tuple[Fleet, Relay]] | None = None

    async def fleet(self) -> Fleet:
        return (await self._running())[0]

    async def reload(self) -> None:
        """Reads the config file again. If that raises `UserError`, the old settings stay."""
        fleet = await self.fleet()
        try:
            await fleet.reload(load_settings(arguments(self._settings)))
        except UserError as error:
            fleet.last_reload_failed = True
            log.error("the settings stay as they were: %s", error)
            raise
        fleet.last_reload_failed = False
        log.info("the settings are reloaded")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        _, relay = await self._running()
        return await relay(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        fleet, relay = await self._running()
        try:
            yield
        finally:
            self._starting = None
            await fleet.close()
            relay.close()

    async def _running(self) -> tuple[Fleet, Relay]:
        if self._starting is None:
            self._starting = asyncio.create_task(self._start())
        # Shielded, so that the request which happened to come first cannot cancel the start by leaving.
        return self._starting.result() if self._starting.done() else await asyncio.shield(self._starting)

    async def _start(self) -> tuple[Fleet, Relay]:
        fleet = Fleet(self._settings)
        await fleet.start()
        return fleet, Relay(fleet.gateway)
