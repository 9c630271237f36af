"""Decides whether a reply with status 200 is whole, and times its tokens."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")


class BadReply(Exception):
    """Locust groups failures by this message."""


@dataclass
class Stream:
    #: What the model said, without its reasoning.
    text: str = ""
    #: When each event with a token came, by `time.perf_counter`. Never empty.
    arrivals: list[float] = field(default_factory=list)


def excerpt(body: bytes) -> str:
    return " ".join(body[:200].decode(errors="replace").split())


def check_completion(body: bytes) -> None:
    if not any(choice.get("finish_reason") for choice in _choices(body)):
        raise BadReply("the reply has no finished choice")


def read_stream(lines: Iterable[bytes]) -> Stream:
    """Reads a streamed chat to the end of its body, so that the connection can be used again."""
    stream, finished, done = Stream(), False, False
    for line in lines:
        if not line.startswith(b"data:"):
            continue
        now, data = time.perf_counter(), line[5:].strip()
        if data == b"[DONE]":
            done = True
            continue
        for choice in _choices(data):
            delta = choice.get("delta") or {}
            finished = finished or bool(choice.get("finish_reason"))
            # The opening event carries a role and no token. A model that stops at once has only its end.
            if any(map(delta.get, _TEXT_FIELDS)) or (finished and not stream.arrivals):
                stream.arrivals.append(now)
                stream.text += delta.get("content") or ""
    if not done:
        raise BadReply("the stream was cut before [DONE]")
    if not finished:
        raise BadReply("the stream was cut before its finish reason")
    return stream


def _choices(data: bytes) -> list[dict[str, Any]]:
    try:
        message = json.loads(data)
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise BadReply(f"not a JSON object: {excerpt(data)}")
    # SGLang also has a flat form of error.
    if message.get("error") or message.get("object") == "error":
        raise BadReply(f"an error inside a 200: {excerpt(data)}")
    choices: list[dict[str, Any]] = message.get("choices") or []
    # Both engines end a request that they gave up on with an ordinary event.
    for choice in choices:
        if choice.get("finish_reason") in ("abort", "error"):
            raise BadReply(f"the engine ended the reply with {choice['finish_reason']!r}")
    return choices
