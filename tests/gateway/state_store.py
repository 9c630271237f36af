"""A real Valkey or Redis on loopback, for the tests of several gateways."""

import os

import pytest

from loadtest.harness.processes import free_port
from loadtest.harness.store import PROGRAM, store

needs_store = pytest.mark.skipif(
    PROGRAM is None and not os.environ.get("CI"), reason="no valkey-server or redis-server"
)


class StoreServer:
    """It has its port from the beginning, so that it can be started late, or again, at the same URL."""

    def __init__(self, stack):
        self.port, self._stack = free_port(), stack
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self, *flags):
        self.process = self._stack.enter_context(store(self.port, flags))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
