"""Runs the gateway: Rust on the public port, and the app behind it under uvicorn."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Iterator

import uvicorn

from kvgate._config.settings import Settings
from kvgate._core import Listener
from kvgate._support.errors import UserError
from kvgate._support.process import address
from kvgate._web.app import build_app
from kvgate._web.lifecycle import Service

log = logging.getLogger("kvgate")

#: After SIGTERM, new requests are still taken for this long, while load balancers notice.
LAME_DUCK_SECONDS = 5.0
#: For the last replies to leave.
FLUSH_SECONDS = 5.0


class _AppServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The app must outlive the streams, so signals are not uvicorn's to act on."""
        yield


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[tuple[Service, Listener]]:
    service = Service(settings)
    app = build_app(service)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        log_config=None,
        access_log=False,
        server_header=False,
    )
    server = _AppServer(config)
    with socket.create_server(("127.0.0.1", 0)) as private:
        async with service.lifespan(app):
            gateway = (await service.fleet()).gateway
            try:
                front = Listener(gateway, settings.host, settings.port, private.getsockname()[1])
            except OSError as error:
                raise UserError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
            serving = asyncio.create_task(server.serve([private]))
            try:
                yield service, front
            finally:
                front.close()
                server.should_exit = True
                await serving


async def serve(settings: Settings) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running(settings) as (service, front):
        log.info("serving on %s", address(settings.host, front.port, tls=settings.tls_cert is not None))
        while await signals.get() == signal.SIGHUP:
            with contextlib.suppress(UserError):
                await service.reload()
        draining = asyncio.create_task(_drain(service, front))
        while not draining.done() and (signals.empty() or signals.get_nowait() == signal.SIGHUP):
            await asyncio.wait([draining], timeout=0.05)
        draining.cancel()


async def _drain(service: Service, front: Listener) -> None:
    """The port stays open until the last request has ended, since liveness must hold until then."""
    fleet, began = await service.fleet(), time.monotonic()
    service.stopping = True
    if waiting_for := fleet.gateway.open_requests():
        log.info("finishing %d open requests; signal again to stop at once", waiting_for)
    while waiting_for := fleet.gateway.open_requests():
        if time.monotonic() - began > fleet.settings.shutdown_timeout:
            log.warning("cutting %d requests that outlasted --shutdown-timeout", waiting_for)
            return
        if time.monotonic() - began > LAME_DUCK_SECONDS:
            fleet.gateway.refuse_new_requests()
        await asyncio.sleep(0.05)
    front.close()
    closed = time.monotonic()
    while front.open_connections():
        # A request may have slipped in just before the port closed.
        limit = fleet.settings.shutdown_timeout if fleet.gateway.open_requests() else FLUSH_SECONDS
        if time.monotonic() - closed > limit:
            return
        await asyncio.sleep(0.02)
