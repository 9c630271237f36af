"""Finds patterns in a log of any size, however it was collected: gzipped, coloured, UTF-16 or as JSON."""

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

_CHUNK_BYTES = 1 << 20
#: A colour code, without the escape character that starts it.
_COLOUR = re.compile(rb"\[(?:\d{1,3}(?:;\d{1,3})*)?m")
#: The escape character as a terminal gets it, and as syslog, JSON and `cat -v` spell it.
_ESCAPES = (b"\x1b", b"#033", b"\\u001b", b"\\x1b", b"\\033", b"^[")
#: The plain text at the start of a pattern. A character that `?` or `*` makes optional is not part of it.
_LITERAL_PREFIX = re.compile(r"[\w #:,;'=/-]+(?![?*])")
#: The characters of numbers and ids, in which otherwise equal lines differ.
_HEX_DIGITS = b"0123456789abcdef"
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Hit:
    """One match of a pattern in a log."""

    #: Its `string` is a chunk of many lines.
    match: re.Match[str]
    lines_before_chunk: int

    @property
    def before(self) -> str:
        """Its line, up to the match."""
        text, start = self.match.string, self.match.start()
        return text[text.rfind("\n", 0, start) + 1 : start]

    @property
    def rest(self) -> str:
        """Its line, from the match on."""
        text, start = self.match.string, self.match.start()
        end = text.find("\n", start)
        return text[start : end if end >= 0 else None]

    @property
    def line_number(self) -> int:
        return self.lines_before_chunk + self.match.string.count("\n", 0, self.match.start()) + 1


class Scanner(Generic[T]):
    """Searches a log for patterns, each of which has a label of type `T`.

    No pattern is anchored to the start of a line, so timestamps and the prefixes of ranks do not matter.
    """

    def __init__(self, rules: Iterable[tuple[str, T]]) -> None:
        self._rules = [(_required_text(pattern), re.compile(pattern), label) for pattern, label in rules]

    def scan(self, path: str) -> Iterator[tuple[T, Hit]]:
        """Every match with its label, in the order of the log. `-` is standard input."""
        lines_read = 0
        for chunk in _chunks(path):
            # Without its numbers and ids, a long log is a few distinct lines over and over. Searching those
            # for each pattern's plain text quickly shows which patterns are worth running on the chunk.
            distinct_lines = b"\n".join(set(chunk.translate(None, _HEX_DIGITS).split(b"\n")))
            text = chunk.decode(errors="replace")
            found = [
                (match, label)
                for required, pattern, label in self._rules
                if required in distinct_lines
                for match in pattern.finditer(text)
            ]
            for match, label in sorted(found, key=lambda pair: pair[0].start()):
                yield label, Hit(match, lines_read)
            lines_read += text.count("\n")


def _required_text(pattern: str) -> bytes:
    literal = _LITERAL_PREFIX.match(pattern)
    assert literal, f"{pattern} must start with plain text, or every byte of a log would cost a match"
    return literal[0].encode().translate(None, _HEX_DIGITS)


def _chunks(path: str) -> Iterator[bytes]:
    """The log in bounded chunks, each of which ends with a whole line unless that line is very long."""
    try:
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(
                open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")
            )
            is_gzipped = raw.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            file: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            while chunk := file.read(_CHUNK_BYTES):
                yield _to_plain_text(chunk + file.readline(_CHUNK_BYTES))
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _to_plain_text(chunk: bytes) -> bytes:
    # Dropping NULs also turns the UTF-16 of PowerShell's redirection into ASCII. The second
    # replacement is for the no-break spaces in a log that was copied from a web page.
    chunk = chunk.replace(b"\0", b"").replace(b"\xc2\xa0", b" ")
    if b"\n" not in chunk:
        chunk = chunk.replace(b"\r", b"\n")
    chunk, colours = _COLOUR.subn(b"", chunk)
    for escape in _ESCAPES if colours else ():
        chunk = chunk.replace(escape, b"")
    return chunk
