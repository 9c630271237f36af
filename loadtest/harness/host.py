"""Finds a server's processes on this machine, and reads their CPU time."""

import contextlib
from urllib.parse import urlsplit

import psutil

#: A single-threaded process above this percentage of a core is taken to be the bottleneck.
SATURATED_CPU_PERCENT = 85


def listener(url: str) -> psutil.Process | None:
    """The process that listens at a loopback address, if the system lets this user see it."""
    parts = urlsplit(url)
    if parts.hostname not in ("127.0.0.1", "localhost", "::1"):
        return None
    with contextlib.suppress(psutil.Error):
        owners = [
            psutil.Process(socket.pid)
            for socket in psutil.net_connections("tcp")
            if socket.status == psutil.CONN_LISTEN and socket.pid and socket.laddr[1:] == (parts.port,)
        ]
        return min(owners, key=psutil.Process.create_time, default=None)
    return None


def family(process: psutil.Process) -> list[psutil.Process]:
    """The process and all its descendants, since an engine is several processes."""
    return [process, *process.children(recursive=True)]


def family_cpu_seconds(process: psutil.Process) -> float:
    times = [member.cpu_times() for member in family(process)]
    return sum(each.user + each.system for each in times)


def cpu_seconds(process: psutil.Process) -> float | None:
    """`family_cpu_seconds` for a server that something else started, and so may stop: None once it has."""
    try:
        return family_cpu_seconds(process)
    except psutil.Error:
        return None
