"""The benchmark of vllm-project/vllm#37730: its published load and results, and payloads of our own."""

from dataclasses import dataclass
from random import Random
from typing import Any

from loadtest.scenario.prose import prose

PUBLISHED_USERS = 150
PUBLISHED_SECONDS = 45
PAYLOAD_COUNT = 256
MIN_PROMPT_TOKENS = 32
MAX_PROMPT_TOKENS = 128
# With a mean output of 28 tokens, an L4's measured step time gives about vLLM's published latency. Lengths
# vary because with equal ones all users would finish together, and the count of requests would rise in jumps.
MIN_OUTPUT_TOKENS = 8
MAX_OUTPUT_TOKENS = 48


@dataclass(frozen=True)
class Published:
    """One engine's row of the published results."""

    name: str
    requests: int
    requests_per_second: float
    mean_latency_s: float
    host_cpu_percent: float


PUBLISHED = {
    "vllm": Published("vLLM", 16_369, 363.76, 0.4140, 251),
    "sglang": Published("SGLang", 6_750, 150.00, 1.0134, 127),
}


def _payload(random: Random) -> dict[str, Any]:
    return {
        "prompt": prose(random, random.randint(MIN_PROMPT_TOKENS, MAX_PROMPT_TOKENS)),
        "max_tokens": random.randint(MIN_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS),
        "temperature": 0,
        # So that every engine and model does the same work.
        "ignore_eos": True,
    }


PAYLOADS = [_payload(Random(seed)) for seed in range(PAYLOAD_COUNT)]
