"""Reads an OpenAI completion or chat reply that came with status 200, and decides whether it is whole."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_EXCERPT_BYTES = 200


class BadReply(Exception):
    """The reply is malformed, cut short, or holds an error. Locust groups failures by this message."""


@dataclass
class Reply:
    """What has been read of one reply. Give it a stream's lines as they come, or a whole body at once."""

    #: What the model said, without its reasoning.
    text: str = ""
    #: When each event with a token came, by `time.perf_counter`. A finished reply has at least one.
    arrivals: list[float] = field(default_factory=list)
    #: The `id` of every event. A single reply has only one.
    ids: set[str] = field(default_factory=set)
    has_finish_reason: bool = False
    has_done: bool = False
    continues_after_done: bool = False
    #: Whether it has a line that is not `data:`, or an event with no `id` or no `choices`. A client skips
    #: those, but a simulated replica never sends them.
    has_extras: bool = False

    def add_line(self, line: bytes) -> None:
        """Reads one line of a stream of server-sent events."""
        if not line.startswith(b"data:"):
            self.has_extras |= bool(line.strip())
            return
        self.continues_after_done |= self.has_done
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            self.has_done = True
        else:
            self.add_message(data)

    def add_message(self, data: bytes) -> None:
        """Reads the JSON of one event, or of a reply that is not streamed."""
        now = time.perf_counter()
        message = _parse(data)
        self.has_extras |= "id" not in message or message.get("choices") is None
        if "id" in message:
            self.ids.add(str(message["id"]))
        for choice in message.get("choices") or []:
            self._add_choice(choice, now)

    def _add_choice(self, choice: dict[str, Any], now: float) -> None:
        finish_reason = choice.get("finish_reason")
        # Both engines end a request that they gave up on with an ordinary event.
        if finish_reason in ("abort", "error"):
            raise BadReply(f"the engine ended the reply with {finish_reason!r}")
        self.has_finish_reason |= bool(finish_reason)
        said = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or said.get("content") or ""
        self.text += text
        # A chat's opening event has a role and no token, so it is not timed. If the model stops at once, the
        # event with the finish reason stands for its first token.
        has_token = text or said.get("reasoning") or said.get("reasoning_content")
        if has_token or (self.has_finish_reason and not self.arrivals):
            self.arrivals.append(now)


def read_stream(lines: Iterable[bytes]) -> Reply:
    """Reads to the end of the body, even after `[DONE]`, so that the connection can be used again."""
    reply = Reply()
    for line in lines:
        reply.add_line(line)
    if not reply.has_done:
        raise BadReply("the stream was cut before [DONE]")
    if not reply.has_finish_reason:
        raise BadReply("the stream was cut before its finish reason")
    return reply


def check_completion(body: bytes) -> None:
    """Raises `BadReply` unless this reply, which was not streamed, is whole."""
    reply = Reply()
    reply.add_message(body)
    if not reply.has_finish_reason:
        raise BadReply("the reply has no finished choice")


def excerpt(body: bytes) -> str:
    """The start of a body on one line, for an error message."""
    return " ".join(body[:_EXCERPT_BYTES].decode(errors="replace").split())


def _parse(data: bytes) -> dict[str, Any]:
    try:
        message = json.loads(data)
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise BadReply(f"not a JSON object: {excerpt(data)}")
    # SGLang's errors can also have their fields at the top level, with no "error" key.
    if message.get("error") or message.get("object") == "error":
        raise BadReply(f"an error inside a 200: {excerpt(data)}")
    return message
