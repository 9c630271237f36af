"""The CPU time of a server that something else started on this machine."""

import contextlib
from urllib.parse import urlsplit

import psutil

#: A single-threaded process above this percentage of a core makes its work wait.
SATURATED_PERCENT = 85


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


def cpu_seconds(process: psutil.Process) -> float | None:
    """With its children, since an engine is several processes. None once it has gone."""
    try:
        return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])
    except psutil.Error:
        return None
