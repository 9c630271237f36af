"""Finds the peers' knee on a workload, and the request cap or rate limit that serves a peer best."""

from kvgate._core_types.simulation import ReplayConfig

from loadtest.bench.on_time.trial import Journal, Trial
from loadtest.harness.gateways import PEERS

_KNEE_STEP = 1.05
_CAPS = [8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]


def knee(journal: Journal, replay: ReplayConfig, guess: float) -> float:
    """The highest rate, in steps of 5%, at which some peer on its defaults keeps 90% on time."""

    def rate(step: int) -> float:
        return round(guess * _KNEE_STEP**step, 1)

    def holds(step: int) -> bool:
        return any(journal.on_time(Trial(peer, replay | {"rate": rate(step)})) >= 0.9 for peer in PEERS)

    if holds(0):
        return rate(next(step for step in range(1, 40) if not holds(step)) - 1)
    return rate(next(step for step in range(-1, -40, -1) if holds(step)))


def best_limits(journal: Journal, peer: str, replay: ReplayConfig, knee: float) -> Trial:
    """Climbs to the best cap on concurrent requests, and then tries a short queue and rate limits."""

    def limited(cap: int, rate: float | None = None, queue: int = 0) -> Trial:
        # In the other two the cap is a bucket that also refills with time, by default a whole cap a second.
        refill = round(rate) if rate else 0 if peer == "smg" else 1
        flags = (
            f"--max-concurrent-requests {cap} --rate-limit-tokens-per-second {refill} --queue-size {queue}"
        )
        return Trial(peer, replay, (*flags.split(), "--queue-timeout-secs", "1"))

    at = _CAPS.index(64)
    for step in (-1, 1):
        while 0 <= at + step < len(_CAPS):
            # A point of difference is noise, and means that the cap does nothing here.
            if journal.on_time(limited(_CAPS[at + step])) <= journal.on_time(limited(_CAPS[at])) + 0.01:
                break
            at += step
    cap = _CAPS[at]
    trials = [limited(cap), limited(cap, queue=round(knee / 4))]
    trials += [limited(cap * 3 // 2 if peer == "smg" else 4, knee * share) for share in (0.9, 1.1)]
    return max(trials, key=journal.on_time)
