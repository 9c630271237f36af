"""Sends one streamed completion request, and records how its reply went."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from kvgate._engines.client import MAX_REPLY_BYTES
from kvgate._engines.parsing import as_count, as_object


@dataclass
class Reply:
    """One request's reply. It is filled in as it arrives, so that a stage that times out keeps what came."""

    #: Times on the monotonic clock.
    sent_at: float = 0
    first_token_at: float | None = None
    finished_at: float | None = None
    #: The events that carried output.
    events: int = 0
    #: The engine's own counts.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    status: int | None = None
    error: str | None = None


async def send_request(http: httpx.AsyncClient, body: dict[str, Any], reply: Reply) -> None:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    reply.sent_at = time.monotonic()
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
        message = _error_message(_parse_object(pending)) or pending.decode(errors="replace")
        reply.error = f"HTTP {reply.status}: {message}"
    elif reply.finished_at is None:
        reply.error = reply.error or "the stream ended before the reply did"


def _read_event(line: bytes, reply: Reply) -> None:
    event = _parse_object(line.removeprefix(b"data:")) if line.startswith(b"data:") else {}
    if event.get("error"):
        reply.error = _error_message(event) or "the stream held an error"
    if isinstance(usage := event.get("usage"), dict):
        reply.prompt_tokens = as_count(usage.get("prompt_tokens"))
        reply.output_tokens = as_count(usage.get("completion_tokens"))
    choices = event.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        now, reason = time.monotonic(), choices[0].get("finish_reason")
        reply.first_token_at = reply.first_token_at or now
        reply.events += 1
        if reason in ("abort", "error"):
            reply.error = reply.error or f"the engine ended the request with `{reason}`"
        elif reason:
            reply.finished_at = now


def _parse_object(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return as_object(document)


def _error_message(document: dict[str, Any]) -> str:
    """vLLM nests the message under `error`. SGLang does so only in streams."""
    error = document.get("error", document)
    return str((error.get("message") or "") if isinstance(error, dict) else error)
