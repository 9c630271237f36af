"""Writes Markdown tables."""

from collections.abc import Sequence

#: A table's row: its cells, by their column's heading.
Row = dict[str, str]

_MIN_RULE_WIDTH = 3


def figure(template: str, value: float | None) -> str:
    """`value` formatted by `template`, or a dash if it was not measured."""
    return "-" if value is None else template.format(value)


def table(rows: Sequence[Row], *, padded: bool = False) -> str:
    """A table with the columns of the first row, and no newline at its end.

    A padded table lines up in a terminal. An unpadded one is for the docs, and right-aligns every column but
    the first when it is rendered.
    """
    headings = list(rows[0])
    lines = [headings, *([row[heading] for heading in headings] for row in rows)]
    if padded:
        widths = [max(_MIN_RULE_WIDTH, *map(len, column)) for column in zip(*lines, strict=True)]
        lines = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
        rule = ["-" * width for width in widths]
    else:
        rule = ["---"] + ["--:"] * (len(headings) - 1)
    lines.insert(1, rule)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
