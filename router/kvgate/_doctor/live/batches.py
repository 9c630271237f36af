"""The load of the three stages: how many requests each sends, how long they are, and their text."""

import random
from dataclasses import dataclass

from kvgate._doctor.findings import Stage

#: Assumed of a server that does not tell its context.
FALLBACK_CONTEXT_TOKENS = 2048
#: The longest request that is sent: several prefill chunks of any engine, yet only seconds on a GPU.
MAX_REQUEST_TOKENS = 32_768
_SHORT_REQUEST_TOKENS = 80
_TYPICAL_REQUEST_TOKENS = 1024
_LONG_OUTPUT_TOKENS = 16
_TYPICAL_OUTPUT_TOKENS = 128
#: Each word is one token in the common vocabularies. Stage 1 measures the ratio, for those where it is not.
_WORDS = (
    "the of and to in is that for on as with by at from or an time work part line long open small light "
    "first water house world day year place point"
)


@dataclass(frozen=True)
class Batch:
    """One stage's requests, which are all of one size and are sent at once."""

    stage: Stage
    requests: int
    prompt_tokens: int
    output_tokens: int

    @property
    def request_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def total_tokens(self) -> int:
        return self.requests * self.request_tokens


def nearly_all_of(limit_tokens: int) -> int:
    """SGLang never schedules a request that comes within a page or two of the size of its KV cache."""
    return limit_tokens * 15 // 16


def make_batches(context: int, request_limit: int, concurrency: int) -> list[Batch]:
    """`request_limit` is the most tokens in one request, which a small KV cache puts below `context`."""
    long = min(nearly_all_of(request_limit), MAX_REQUEST_TOKENS)
    typical = min(_TYPICAL_REQUEST_TOKENS, context // 4, long)
    short = min(_SHORT_REQUEST_TOKENS, long)
    return [
        _batch(Stage.SHORT, 1, short, output_tokens=short // 5),
        _batch(Stage.LONG, 1, long, output_tokens=min(_LONG_OUTPUT_TOKENS, long // 5)),
        _batch(Stage.TOGETHER, concurrency, typical, output_tokens=min(_TYPICAL_OUTPUT_TOKENS, typical // 4)),
    ]


def _batch(stage: Stage, requests: int, request_tokens: int, output_tokens: int) -> Batch:
    return Batch(stage, requests, max(1, request_tokens - output_tokens), max(1, output_tokens))


def make_prompt(words: int) -> str:
    """Always the same words, but in a new order, so that no prefix cache can lighten the load."""
    vocabulary = _WORDS.split()
    random.shuffle(vocabulary)
    return "".join(" " + vocabulary[index % len(vocabulary)] for index in range(max(1, words)))
