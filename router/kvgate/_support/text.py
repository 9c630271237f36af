"""Text for a terminal of 80 columns."""

import textwrap

LINE_WIDTH = 80


def wrap(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    """Breaks `text` into lines, and never inside a flag or a URL.

    `hanging` is the indent of the lines after the first, if that differs from `indent`.
    """
    return textwrap.wrap(
        text,
        LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_on_hyphens=False,
        break_long_words=False,
    )


def wrap_notes(notes: list[str]) -> list[str]:
    label = "Note: "
    return [line for note in notes for line in wrap(label + note, hanging=" " * len(label))]
