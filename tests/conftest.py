import contextlib

import pytest


@pytest.fixture
async def stack():
    """Closes what a test has started, in reverse order, when the test ends."""
    async with contextlib.AsyncExitStack() as stack:
        yield stack
