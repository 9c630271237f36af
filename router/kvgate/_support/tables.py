"""Tables for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table


def table(label: str, *figures: str) -> Table:
    """A column of labels, and columns of figures. A narrow terminal folds labels, never figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    result.add_column(label, overflow="fold")
    for name in figures:
        result.add_column(name, justify="right", no_wrap=True)
    return result


def console() -> Console:
    # Names come from engines and users, and brackets in them are not markup. A pipe has no width to fit.
    plain = Console(markup=False, highlight=False)
    return plain if plain.is_terminal else Console(markup=False, highlight=False, width=160, soft_wrap=True)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def count(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}"
