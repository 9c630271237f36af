"""Tables for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

#: A pipe or a file has no width of its own.
_PIPED_WIDTH_COLUMNS = 160


def table(label: str, *figures: str) -> Table:
    """A column of labels, and columns of figures. A narrow terminal folds labels, never figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    result.add_column(label, overflow="fold")
    for name in figures:
        result.add_column(name, justify="right", no_wrap=True)
    return result


def console() -> Console:
    # Markup is off because names come from engines and users, and may have brackets in them.
    terminal = Console(markup=False, highlight=False)
    if terminal.is_terminal:
        return terminal
    return Console(markup=False, highlight=False, width=_PIPED_WIDTH_COLUMNS, soft_wrap=True)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def count(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}"
