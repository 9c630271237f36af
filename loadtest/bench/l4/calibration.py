"""Sets a simulated replica's timing so that it serves the benchmark's payloads at a published rate."""

from dataclasses import asdict, dataclass
from statistics import fmean

from loadtest.scenario.l4_workload import PAYLOADS, PUBLISHED, PUBLISHED_USERS

# From a public measurement of Qwen2.5-0.5B on an L4 (ai.wmx.dev/benchmarks).
_STEP_MS = 5.0
_PREFILL_US = 20.0
_KV_TOKENS = 1_100_000
_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Timing:
    """The flags of `kvgate sim`."""

    engine: str
    step_ms: float
    prefill_us: float
    sequence_us: float
    context_us: float = 0
    kv_tokens: int = _KV_TOKENS
    block_size: int = _BLOCK_TOKENS

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items()]


def calibrated(engine: str, slowdown: float = 1) -> Timing:
    """Solves for the one free figure, the time that a decoding sequence adds to a step.

    The replica is never idle, so each request must cost it 1 / rate: its part of the fixed time of the
    steps that it lives through, its prefill, and its decoding.
    """
    output = fmean(payload["max_tokens"] for payload in PAYLOADS)
    # Each prompt is cached, except for its last block.
    prefilled = fmean((len(payload["prompt"].split()) - 1) % _BLOCK_TOKENS + 1 for payload in PAYLOADS)
    # A request first waits out the step that is running. SGLang prefills in steps of their own, and under
    # this load there is one for each step that decodes.
    steps = output + 1 if engine == "vllm" else 2 * output
    request_us = 1e6 / PUBLISHED[engine].requests_per_second
    decoding_us = request_us - steps * _STEP_MS * 1e3 / PUBLISHED_USERS - prefilled * _PREFILL_US
    # The first token comes from the prefill.
    sequence_us = decoding_us / (output - 1)
    return Timing(engine, _STEP_MS * slowdown, _PREFILL_US * slowdown, round(sequence_us * slowdown, 2))
