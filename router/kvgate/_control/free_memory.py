"""Returns the memory of a burst of requests to the operating system.

glibc's allocator shrinks its heap only from the end, so one small allocation that outlives a burst keeps all
of the burst's memory in the process. `malloc_trim` gives back the free pages anywhere in the heap. It locks
the heap while it runs, so it is called only when there is much to gain. Other C libraries lack it, and return
free pages by themselves.
"""

import asyncio
import ctypes
import mmap
from collections.abc import Callable
from pathlib import Path

CHECK_INTERVAL_SECONDS = 3.0
#: A smaller change is not worth a trim.
_MIN_CHANGE_BYTES = 32 << 20
#: Clients' memory has fallen once it is under this fraction of its peak.
_FALLEN_FRACTION = 0.75
_PROCESS_MEMORY = Path("/proc/self/statm")


class TrimPolicy:
    """Decides from regular samples when the heap is likely to have many free pages."""

    def __init__(self, resident_bytes: int) -> None:
        self.note_trim(0, resident_bytes)

    def note_trim(self, clients_bytes: int, resident_bytes: int) -> None:
        self._peak_clients_bytes = clients_bytes
        self._resident_bytes = resident_bytes

    def should_trim(self, clients_bytes: int, resident_bytes: int) -> bool:
        peak = self._peak_clients_bytes = max(self._peak_clients_bytes, clients_bytes)
        has_fallen = clients_bytes <= min(peak - _MIN_CHANGE_BYTES, peak * _FALLEN_FRACTION)
        # A burst that came and went between two samples shows only in the size of the process.
        has_grown = resident_bytes >= self._resident_bytes + _MIN_CHANGE_BYTES
        return has_fallen or has_grown


async def return_free_memory(clients_bytes: Callable[[], int]) -> None:
    """Runs until it is cancelled. `clients_bytes` gives the memory that requests and connections take now."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is None or not _PROCESS_MEMORY.exists():
        return
    policy = TrimPolicy(_resident_bytes())
    while True:
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)
        in_use = clients_bytes()
        if policy.should_trim(in_use, _resident_bytes()):
            await asyncio.to_thread(malloc_trim, ctypes.c_size_t(0))
            policy.note_trim(in_use, _resident_bytes())


def _resident_bytes() -> int:
    _, resident_pages, *_ = _PROCESS_MEMORY.read_text().split()
    return int(resident_pages) * mmap.PAGESIZE
