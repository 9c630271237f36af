"""Units of memory. Sizes are whole bytes throughout, and become GiB only in flags and reports."""

MIB = 1 << 20
GIB = 1 << 30


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def format_gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.2f} GiB"
