"""Polls a DNS name that has an address for each replica."""

import asyncio
import socket
from collections.abc import Callable

from kvgate._discovery.source import Outage, Source, Update

#: The system's resolver does not tell a record's time to live.
POLL_SECONDS = 5.0


async def watch(source: Source, report: Callable[[Update], None]) -> None:
    while True:
        report(await _look_up(source))
        await asyncio.sleep(POLL_SECONDS)


async def _look_up(source: Source) -> Update:
    # The resolver has its own timeouts. A timeout here could not stop its thread, so threads would pile up.
    try:
        records = await asyncio.get_running_loop().getaddrinfo(
            source.name, source.port, type=socket.SOCK_STREAM
        )
    except OSError as error:
        return Outage(error.strerror or repr(error))
    # A replica with both an IPv4 and an IPv6 address would be given its budget twice.
    addresses = [address for family, *_, address in records if family == socket.AF_INET]
    addresses = addresses or [address for *_, address in records]
    if not addresses:
        return Outage("the name has no address")
    unique = sorted({(str(host), int(port)) for host, port, *_ in addresses})
    return [source.found(host, port) for host, port in unique]
