"""A Valkey or Redis server on loopback."""

import contextlib
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


@contextlib.contextmanager
def store(port: int, flags: Sequence[str] = ()) -> Iterator[subprocess.Popen[bytes]]:
    if PROGRAM is None:
        raise SystemExit("install valkey-server or redis-server")
    command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} did not start")
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield server
        finally:
            server.kill()
