"""The benchmark of vllm-project/vllm#37730: what was published, and our payloads in place of what was not."""

from dataclasses import dataclass
from random import Random
from typing import Any

from loadtest.scenario.prose import prose

USERS = 150
SECONDS = 45
PROMPT_TOKENS = (32, 128)
# With a mean of 28, an L4's measured step time gives about the published latency of vLLM. Lengths vary
# because equal ones would make the users finish in waves, and the count jump by a wave at a time.
OUTPUT_TOKENS = (8, 48)


@dataclass(frozen=True)
class Published:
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
        "prompt": prose(random, random.randint(*PROMPT_TOKENS)),
        "max_tokens": random.randint(*OUTPUT_TOKENS),
        "temperature": 0,
        # So that every engine and model does the same work.
        "ignore_eos": True,
    }


POOL = [_payload(Random(seed)) for seed in range(256)]
