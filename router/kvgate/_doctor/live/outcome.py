"""What happened in one stage."""

import math
from dataclasses import dataclass

from kvgate._doctor.live.batches import Batch
from kvgate._doctor.live.requests import Reply


@dataclass
class Outcome:
    batch: Batch
    replies: list[Reply]
    seconds: float = 0
    timed_out: bool = False
    died: bool = False
    #: Preemptions during the stage, and the highest KV usage seen. `None` if the engine does not report them.
    preemptions: int | None = None
    peak_kv_usage: float | None = None

    @property
    def failed_requests(self) -> int:
        return sum(bool(reply.error) or reply.finished_at is None for reply in self.replies)

    @property
    def concurrent_requests(self) -> int:
        """How many requests had their first token before any finished. The rest had to wait for room."""
        first_end = min((reply.finished_at for reply in self.replies if reply.finished_at), default=math.inf)
        starts = [reply.first_token_at for reply in self.replies if reply.first_token_at is not None]
        return sum(start <= first_end for start in starts)

    @property
    def slowest_first_token_seconds(self) -> float:
        """Valid only if no request failed."""
        return max((reply.first_token_at or 0) - reply.sent_at for reply in self.replies)
