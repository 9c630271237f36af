"""A simulated replica that the soak test can kill and start again."""

import contextlib

from loadtest.harness.processes import KVGATE, free_port, started


class Replica:
    """A `kvgate sim` process. It keeps its port, and so its URL, across restarts."""

    def __init__(self, engine: str, *flags: str) -> None:
        self._port, self._running = free_port(), contextlib.ExitStack()
        self._command = [*KVGATE, "sim", "--engine", engine, "--port", str(self._port), *flags]
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self) -> None:
        self._running.enter_context(started(lambda _: self._command, port=self._port))

    def kill(self) -> None:
        self._running.close()

    def __enter__(self) -> "Replica":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
