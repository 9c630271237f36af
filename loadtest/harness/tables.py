"""Markdown tables that also read well in a terminal."""

from collections.abc import Sequence

#: A table's row: its cells by their column's heading.
Row = dict[str, str]


def figure(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)


def table(rows: Sequence[Row]) -> str:
    widths = {name: max(3, len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    heading = {name: name for name in widths}
    rule = {name: "-" * width for name, width in widths.items()}
    lines = (" | ".join(row[name].ljust(widths[name]) for name in widths) for row in [heading, rule, *rows])
    return "\n".join(f"| {line} |" for line in lines)
