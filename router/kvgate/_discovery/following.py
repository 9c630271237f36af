"""Follows one source, and passes each new list of replicas on to the control plane."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvgate._discovery.source import Found, Source, Update

log = logging.getLogger("kvgate")


async def follow(source: str, publish: Callable[[list[Found] | None], Awaitable[None]]) -> None:
    """Publishes the whole list whenever it changes, and `None` while it cannot be had, until cancelled."""
    parsed, latest = Source.parse(source), _Latest(source)
    # Imported here, so that a gateway carries only the kind that it uses.
    if parsed.kind == "k8s":
        from kvgate._discovery.k8s.watch import watch
    else:
        from kvgate._discovery.dns import watch
    # Publishing waits for new replicas to answer. Reading goes on meanwhile, so that a burst of changes
    # costs one wait, and a pod on its way out is not left in service behind a backlog.
    async with asyncio.TaskGroup() as group:
        group.create_task(watch(parsed, latest.take))
        group.create_task(latest.pass_on(publish))


class _Latest:
    """The last list that a source gave, and why it gives none now."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._found: list[Found] | None = None
        self._problem: str | None = None
        self._is_unpublished = False
        self._changed = asyncio.Event()

    def take(self, update: Update) -> None:
        if isinstance(update, str):
            if update != self._problem:
                log.warning("%s cannot be listed, so its last list stands: %s", self._source, update)
            if self._problem is None:
                self._changed.set()
            self._problem = update
        elif update != self._found or self._problem is not None:
            ready = sum(not found.draining for found in update)
            level = logging.INFO if ready else logging.WARNING
            log.log(level, "%s lists %d ready, %d not", self._source, ready, len(update) - ready)
            self._found, self._problem, self._is_unpublished = update, None, True
            self._changed.set()

    async def pass_on(self, publish: Callable[[list[Found] | None], Awaitable[None]]) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            # A list that came just before an outage is the one that must stand through it.
            updates = [self._found] * self._is_unpublished + [None] * (self._problem is not None)
            self._is_unpublished = False
            for update in updates:
                try:
                    await publish(update)
                except Exception:
                    # One list that cannot be applied must not hide all later ones.
                    log.exception("the list from %s could not be applied", self._source)
