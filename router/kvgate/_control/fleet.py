"""The running gateway, and which replicas it has."""

import asyncio
import contextlib
import functools
import logging
import ssl
from collections.abc import Iterable
from typing import Any

from kvgate._config.settings import Backend, Settings, client_keys
from kvgate._control.backend_config import Target
from kvgate._control.gateway_config import gateway_config
from kvgate._control.replica import Replica
from kvgate._control.state import FleetState, backend_states
from kvgate._core import Gateway
from kvgate._discovery import Found, follow
from kvgate._support.errors import UserError

log = logging.getLogger("kvgate")

#: How long to wait for new replicas to answer, so that the next request finds them.
FIRST_LOOK_SECONDS = 3.0
MAX_REPLICAS = 4096
_NEED_RESTART = ("host", "port", "discover", "state_url", "state_namespace")


class Fleet:
    """Made inside a running event loop, and bound to it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        _check_roots(settings)
        try:
            self.gateway = Gateway(gateway_config(settings))
        except ValueError as error:
            raise UserError(str(error)) from None
        self.last_reload_failed = False
        self.replicas: dict[str, Replica] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}
        #: By who listed them, and then by URL. A later source outranks an earlier one.
        self._listed: dict[str, dict[str, tuple[Backend, str | None]]] = {
            source: {} for source in (*settings.discover, "settings", "admin")
        }
        #: Whether each source of discovery answers, once it has been asked.
        self._discovery_up: dict[str, bool] = {}
        #: By who wants them drained. A replica serves only while no one does.
        self._drained: dict[str, set[str]] = {source: set() for source in (*settings.discover, "admin")}
        self._followers: list[asyncio.Task[None]] = []
        self._changing = asyncio.Lock()

    async def start(self) -> None:
        for source in self.settings.discover:
            self._followers.append(
                asyncio.create_task(follow(source, functools.partial(self._found, source)))
            )
        await self._apply_settings()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * FIRST_LOOK_SECONDS):
                while self._discovery_up.keys() < set(self.settings.discover):
                    await asyncio.sleep(0.02)
        if self.settings.state_url is not None:
            # Imported here, since most gateways have no use for its three megabytes.
            from kvgate._control.store import Store

            store = Store(
                self.gateway, self.settings.state_url.get_secret_value(), self.settings.state_namespace
            )
            self._followers.append(asyncio.create_task(store.run()))
            await store.tried.wait()

    async def close(self) -> None:
        tasks = [*self._followers, *self._watches.values()]
        await _stop(tasks)
        self.gateway.close()

    async def reload(self, settings: Settings) -> None:
        """Takes on all of `settings`, or raises `UserError` and takes on none."""
        for name in _NEED_RESTART:
            if getattr(settings, name) != getattr(self.settings, name):
                raise UserError(f"a change to {name} needs a restart")
        if (settings.tls_cert is None) != (self.settings.tls_cert is None):
            raise UserError("turning TLS on or off needs a restart")
        # A file that is caught half written lacks its end, or everything.
        if self.settings.backends and not settings.backends:
            raise UserError("the new settings list no backend")
        if client_keys(self.settings) and not client_keys(settings):
            raise UserError("the new settings have no API key, and opening the gateway needs a restart")
        if self.settings.admin_key and not settings.admin_key:
            raise UserError("the new settings have no admin key, and turning /admin off needs a restart")
        _check_roots(settings)
        try:
            self.gateway.reconfigure(gateway_config(settings))
        except ValueError as error:
            raise UserError(str(error)) from None
        self.settings = settings
        await self._apply_settings()

    async def add(self, backend: Backend) -> None:
        """Adds a backend, or puts one that is there back in service."""
        if backend.url not in self.replicas and len(self.replicas) >= MAX_REPLICAS:
            raise UserError(f"there are {MAX_REPLICAS} backends already")
        for urls in self._drained.values():
            urls.discard(backend.url)
        self._apply_drains()
        # One that no one lists is only waiting to be removed.
        is_staying = backend.url in self.replicas and backend.url in self._wanted()
        if not is_staying or backend.model_fields_set != {"url"}:
            # A discovered pod's certificate has its Service's name, whatever else is set for it.
            _, server_name = self._wanted().get(backend.url, (None, None))
            self._listed["admin"][backend.url] = (backend, server_name)
            await self._apply()

    async def remove(self, url: str) -> None:
        """Its open requests run to their end."""
        for backends in self._listed.values():
            backends.pop(url, None)
        await self._apply()

    def drain(self, url: str) -> None:
        """Lasts until the backend is added again, or is removed."""
        self._drained["admin"].add(url)
        self._apply_drains()

    def models(self) -> list[dict[str, Any]]:
        cards: dict[str, dict[str, Any]] = {}
        for replica in self.replicas.values():
            for card in replica.cards:
                cards.setdefault(card["id"], card)
        return list(cards.values())

    def state(self) -> FleetState:
        snapshot = self.gateway.snapshot()
        backends = backend_states(snapshot, self.replicas.values())
        return FleetState(snapshot, backends, self._discovery_up, self.last_reload_failed)

    async def _apply_settings(self) -> None:
        self._listed["settings"] = {backend.url: (backend, None) for backend in self.settings.backends}
        await self._apply()

    async def _found(self, source: str, found: list[Found] | None) -> None:
        """While a source cannot be asked, its last list stands."""
        if found is not None:
            self._drained[source] -= {f.url for f in found if not f.draining}
            self._apply_drains()
            # One that is first seen on its way out is of no use.
            wanted = [f for f in found if not f.draining or f.url in self.replicas]
            self._listed[source] = {f.url: (Backend(url=f.url), f.server_name) for f in wanted}
            await self._apply()
            # Only now, so that a pod's successor in the same list is serving first.
            self._drained[source] = {f.url for f in found if f.draining}
            self._apply_drains()
        self._discovery_up[source] = found is not None

    def _wanted(self) -> dict[str, tuple[Backend, str | None]]:
        return {url: entry for backends in self._listed.values() for url, entry in backends.items()}

    async def _apply(self) -> None:
        async with self._changing:
            wanted = self._wanted()
            for url, (backend, server_name) in list(wanted.items())[:MAX_REPLICAS]:
                target = Target.of(backend, self.settings, server_name)
                if url not in self.replicas:
                    self.replicas[url] = Replica(target, self.gateway, self._configure)
                    self._watches[url] = asyncio.create_task(self.replicas[url].watch())
                elif self.replicas[url].target != target:
                    self.replicas[url].target = target
            self._apply_drains()
            # The old go only when the new are in, so that no request finds its model missing between.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FIRST_LOOK_SECONDS):
                    for replica in self.replicas.values():
                        await replica.looked.wait()
            # One listed again meanwhile stays. One dropped meanwhile waits for its own change's new ones.
            for url in self.replicas.keys() - wanted.keys() - self._wanted().keys():
                log.info("%s is removed", url)
                del self.replicas[url]
                self._drained["admin"].discard(url)
            self._configure()
            await _stop([self._watches.pop(url) for url in self._watches.keys() - self.replicas.keys()])

    def _apply_drains(self) -> None:
        drained = {url for urls in self._drained.values() for url in urls}
        for url, replica in self.replicas.items():
            if replica.draining != (url in drained):
                replica.draining = url in drained
                log.info("%s is %s", url, "draining" if replica.draining else "no longer draining")
                replica.tell_health()

    def _configure(self) -> None:
        self.gateway.set_backends([c for replica in self.replicas.values() for c in replica.configs()])
        for replica in self.replicas.values():
            if replica.draining or replica.problem is not None:
                replica.tell_health()


async def _stop(tasks: Iterable[asyncio.Task[None]]) -> None:
    """A client library can swallow a cancellation that coincides with a reply, so it is repeated."""
    running = set(tasks)
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=0.25)


def _check_roots(settings: Settings) -> None:
    try:
        if settings.backend_ca is not None:
            ssl.create_default_context(cafile=settings.backend_ca)
    except OSError as error:
        raise UserError(f"cannot read certificates from {settings.backend_ca}: {error.strerror}") from None
