"""The three stages' requests: their sizes, their text, and how one is sent."""

import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx

from kvgate._doctor.findings import Stage
from kvgate._engines.client import MAX_REPLY_BYTES
from kvgate._engines.parsing import as_count

#: Assumed of a server that does not tell its context.
FALLBACK_CONTEXT = 2048
#: Several prefill chunks of any engine, and yet no more than seconds on a GPU.
LONGEST = 32_768
_TYPICAL = 1024
# Each is one token in the common vocabularies. Stage 1 measures that, for those where it is not.
_WORDS = (
    "the of and to in is that for on as with by at from or an time work part line long open small light "
    "first water house world day year place point"
)


@dataclass(frozen=True)
class Batch:
    stage: Stage
    requests: int
    prompt: int
    output: int

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.output)


def batches(context: int, longest: int, concurrency: int) -> list[Batch]:
    """`longest` is what one request may hold, which a small pool puts below the context."""
    # SGLang never schedules a request that comes within a page or two of its pool's size.
    long = min(longest * 15 // 16, LONGEST)
    typical = min(_TYPICAL, context // 4, long)
    short = min(80, long)
    return [
        Batch(Stage.SHORT, 1, *_divide(short, short // 5)),
        Batch(Stage.LONG, 1, *_divide(long, min(16, long // 5))),
        Batch(Stage.TOGETHER, concurrency, *_divide(typical, min(128, typical // 4))),
    ]


def _divide(tokens: int, output: int) -> tuple[int, int]:
    return max(1, tokens - output), max(1, output)


def prompt(words: int) -> str:
    """Always the same words, but in a new order, so that no prefix cache can lighten the load."""
    vocabulary = _WORDS.split()
    random.shuffle(vocabulary)
    return "".join(" " + vocabulary[index % len(vocabulary)] for index in range(max(1, words)))


@dataclass
class Reply:
    """Filled in as it arrives, so that a stage that times out still has what came."""

    sent: float = 0
    first_token: float | None = None
    finished: float | None = None
    events: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    status: int | None = None
    error: str | None = None


async def send(http: httpx.AsyncClient, body: dict[str, Any], reply: Reply) -> None:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    reply.sent = time.monotonic()
    try:
        async with http.stream("POST", "/v1/completions", json=body, timeout=None) as response:
            reply.status = response.status_code
            pending, size = b"", 0
            async for chunk in response.aiter_bytes():
                pending, size = pending + chunk, size + len(chunk)
                if size > MAX_REPLY_BYTES:
                    break
                if response.is_success:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        _read_event(line, reply)
    except httpx.HTTPError as error:
        reply.error = reply.error or f"the connection broke ({type(error).__name__})"
        return
    if not response.is_success:
        reply.error = f"HTTP {reply.status}: {_message(_parse(pending)) or pending.decode(errors='replace')}"
    elif reply.finished is None:
        reply.error = reply.error or "the stream ended before the reply did"


def _read_event(line: bytes, reply: Reply) -> None:
    event = _parse(line.removeprefix(b"data:")) if line.startswith(b"data:") else {}
    if event.get("error"):
        reply.error = _message(event) or "the stream held an error"
    if isinstance(usage := event.get("usage"), dict):
        reply.prompt_tokens = as_count(usage.get("prompt_tokens"))
        reply.output_tokens = as_count(usage.get("completion_tokens"))
    choices = event.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        now, reason = time.monotonic(), choices[0].get("finish_reason")
        reply.first_token = reply.first_token or now
        reply.events += 1
        if reason in ("abort", "error"):
            reply.error = reply.error or f"the engine ended the request with `{reason}`"
        elif reason:
            reply.finished = now


def _parse(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _message(document: dict[str, Any]) -> str:
    """vLLM nests its errors, and SGLang does so only in streams."""
    error = document.get("error", document)
    return str((error.get("message") or "") if isinstance(error, dict) else error)
