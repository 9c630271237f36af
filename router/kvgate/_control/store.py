"""Carries a gateway's exchanges to Valkey or Redis and back. The core decides what is in them."""

import asyncio
import contextlib
import logging
import time
import uuid
from importlib.resources import files

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError, RedisError

from kvgate._core import Gateway
from kvgate._support.errors import UserError

log = logging.getLogger("kvgate")

VERSION = 1
ANSWER_SECONDS = 1.0
RETRY_SECONDS = 0.25
#: A new gateway learns of the others in its first exchange, and gets its share in these few.
_JOINING_EXCHANGES = 3


class Store:
    def __init__(self, gateway: Gateway, url: str, namespace: str) -> None:
        try:
            # An exchange is never repeated: the next one says all that matters.
            self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0))
            self._redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise UserError(f"state_url has an option that cannot be used: {error}") from None
        self.tried = asyncio.Event()
        self._gateway = gateway
        # Names sort by age, and the oldest gateway pays for the prefixes that it has in common with others.
        self._name = f"{time.time_ns() // 10**6:013d}-{uuid.uuid4().hex[:12]}"
        self._keys = [
            f"kvgate:v{VERSION}:{{{namespace}}}:{name}" for name in ("leases", "uses", "deadlines", "log")
        ]
        self._script = self._redis.register_script((files("kvgate._control") / "store.lua").read_text())
        self._cursor = b"0-0"
        gateway.share_as(self._name)

    async def run(self) -> None:
        problems: set[type[Exception]] = set()
        exchanges = 0
        try:
            while True:
                try:
                    interval = await self._exchange()
                except Exception as error:
                    # The store quotes a command that it does not know, and that may hold the password.
                    cause = str(error).partition(", with args beginning")[0] or "no answer"
                    if type(error) not in problems:
                        log.warning(
                            "the state store is out of reach, so this gateway keeps to an even share: %s",
                            cause,
                        )
                    problems.add(type(error))
                    interval, exchanges = RETRY_SECONDS, _JOINING_EXCHANGES
                else:
                    if problems or exchanges == 0:
                        log.info("budgets are shared through the state store")
                    problems, exchanges = set(), exchanges + 1
                if exchanges >= _JOINING_EXCHANGES:
                    self.tried.set()
                    await asyncio.sleep(interval)
        finally:
            self.tried.set()
            await self._leave()

    async def _exchange(self) -> float:
        arguments = self._gateway.begin_exchange()
        payloads = [arguments["asks"], arguments["uses"], arguments["events"]]
        async with asyncio.timeout(ANSWER_SECONDS):
            try:
                self._cursor, answer = await self._script(self._keys, [self._name, *payloads, self._cursor])
            except ReadOnlyError:
                # After a failover the address leads to the new primary, but this connection does not.
                await self._redis.connection_pool.disconnect()
                raise
        self._gateway.finish_exchange(answer)
        return arguments["interval"]

    async def _leave(self) -> None:
        """Hands the leases back, which would otherwise take three seconds to expire."""
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._redis.zadd(self._keys[2], {self._name: 0}, xx=True)
        await self._redis.aclose()
