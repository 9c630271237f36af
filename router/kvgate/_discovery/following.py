"""Follows one source, and passes each new list of replicas on to the control plane."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvgate._discovery.source import Found, Outage, Source, Update

log = logging.getLogger("kvgate")

#: Takes a source's whole list, or `None` when the source stops answering.
Publish = Callable[[list[Found] | None], Awaitable[None]]


async def follow(source: str, publish: Publish) -> None:
    """Publishes the whole list whenever it changes, and `None` when an outage begins, until cancelled."""
    parsed, latest = Source.parse(source), _LatestUpdate(source)
    # Imported here, so that a gateway loads only the kind of source that it uses.
    if parsed.kind == "k8s":
        from kvgate._discovery.k8s.watch import watch
    else:
        from kvgate._discovery.dns import watch
    # Publishing waits for new replicas to answer, so reading is a separate task. A burst of changes then
    # costs one wait, and the news that a pod is terminating does not queue behind older lists.
    async with asyncio.TaskGroup() as group:
        group.create_task(watch(parsed, latest.record))
        group.create_task(latest.publish_changes(publish))


class _LatestUpdate:
    """Sits between the task that reads and the task that publishes. Only the newest list is kept."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._replicas: list[Found] | None = None
        self._has_unpublished_list = False
        #: Set while the source gives no list.
        self._outage: Outage | None = None
        self._changed = asyncio.Event()

    def record(self, update: Update) -> None:
        if isinstance(update, Outage):
            self._record_outage(update)
        elif update != self._replicas or self._outage is not None:
            self._record_list(update)

    def _record_outage(self, outage: Outage) -> None:
        if outage != self._outage:
            log.warning("%s cannot be listed, so its last list stands: %s", self._source, outage.reason)
        if self._outage is None:
            self._changed.set()
        self._outage = outage

    def _record_list(self, replicas: list[Found]) -> None:
        ready = sum(not replica.draining for replica in replicas)
        level = logging.INFO if ready else logging.WARNING
        log.log(level, "%s lists %d ready, %d not", self._source, ready, len(replicas) - ready)
        self._replicas, self._has_unpublished_list, self._outage = replicas, True, None
        self._changed.set()

    async def publish_changes(self, publish: Publish) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            # A list that came just before an outage is still published, to stand through the outage.
            pending = [self._replicas] if self._has_unpublished_list else []
            if self._outage is not None:
                pending.append(None)
            self._has_unpublished_list = False
            for replicas in pending:
                try:
                    await publish(replicas)
                except Exception:
                    # One list that cannot be applied must not stop all later ones.
                    log.exception("the list from %s could not be applied", self._source)
