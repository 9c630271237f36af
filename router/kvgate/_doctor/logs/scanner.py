"""Finds patterns in a log of any size and in any wrapping."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvgate._support.errors import UserError

T = TypeVar("T")

_CHUNK = 1 << 20
# As a terminal gets them, and as syslog, JSON and `cat -v` spell them.
_COLOUR = re.compile(rb"\[(?:\d{1,3}(?:;\d{1,3})*)?m")
_ESCAPES = (b"\x1b", b"#033", b"\\u001b", b"\\x1b", b"\\033", b"^[")
_LITERAL = re.compile(r"[\w #:,;'=/-]+(?![?*])")
_VARYING = b"0123456789abcdef"


@dataclass(frozen=True)
class Hit:
    match: re.Match[str]
    #: The lines before the chunk that was matched.
    offset: int

    @property
    def head(self) -> str:
        """Its line, up to the match."""
        text, start = self.match.string, self.match.start()
        return text[text.rfind("\n", 0, start) + 1 : start]

    @property
    def tail(self) -> str:
        """Its line, from the match on."""
        text, start = self.match.string, self.match.start()
        end = text.find("\n", start)
        return text[start : end if end >= 0 else None]

    @property
    def line(self) -> int:
        return self.offset + self.match.string.count("\n", 0, self.match.start()) + 1


class Scanner(Generic[T]):
    """No pattern looks at a line's start, so timestamps and rank prefixes do not matter."""

    def __init__(self, rules: Iterable[tuple[str, T]]) -> None:
        self._rules = [(_cue(pattern), re.compile(pattern), label) for pattern, label in rules]

    def scan(self, path: str) -> Iterator[tuple[T, Hit]]:
        """Every match in order. `-` is standard input."""
        offset = 0
        for chunk in _chunks(path):
            # Without its numbers and ids a long log is a few lines over and over, and those are quick to
            # search for which patterns are worth running.
            shapes = b"\n".join(set(chunk.translate(None, _VARYING).split(b"\n")))
            text = chunk.decode(errors="replace")
            found = [
                (match, label)
                for cue, pattern, label in self._rules
                if cue in shapes
                for match in pattern.finditer(text)
            ]
            for match, label in sorted(found, key=lambda pair: pair[0].start()):
                yield label, Hit(match, offset)
            offset += text.count("\n")


def _cue(pattern: str) -> bytes:
    literal = _LITERAL.match(pattern)
    assert literal, f"{pattern} must start with plain text, or every byte of a log would cost a match"
    return literal[0].encode().translate(None, _VARYING)


def _chunks(path: str) -> Iterator[bytes]:
    try:
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(
                open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")
            )
            file: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while chunk := file.read(_CHUNK):
                yield _plain(chunk + file.readline(_CHUNK))
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _plain(chunk: bytes) -> bytes:
    # Dropping NULs also turns the UTF-16 of PowerShell's redirection into ASCII.
    chunk = chunk.replace(b"\0", b"").replace(b"\xc2\xa0", b" ")
    if b"\n" not in chunk:
        chunk = chunk.replace(b"\r", b"\n")
    chunk, colours = _COLOUR.subn(b"", chunk)
    for escape in _ESCAPES if colours else ():
        chunk = chunk.replace(escape, b"")
    return chunk
