"""Makes another program's text safe to print and to save."""

_ELLIPSIS = " ..."
#: Runs of spaces are collapsed, so this many times the limit is read to fill it.
_READ_AHEAD_FACTOR = 4


def printable(text: str, max_length: int = 240) -> str:
    """The text on one line, cut at a word, with no control character that a terminal would obey."""
    start = text[: _READ_AHEAD_FACTOR * max_length]
    words = "".join(character if character.isprintable() else " " for character in start).split()
    line = " ".join(words)
    if len(line) <= max_length:
        return line
    return line[: max_length - len(_ELLIPSIS)].rsplit(" ", 1)[0] + _ELLIPSIS
