"""Reads `public_surface.txt`, the list of what users may rely on. A released line must stay true."""

from pathlib import Path

_LINES = [line.split(" ", 1) for line in Path(__file__).with_suffix(".txt").read_text().splitlines()]
#: The kinds of line that some test tries.
KINDS = {"command", "flag", "workload", "key", "value", "python", "route", "header", "error"}
KINDS |= {"listing-field", "backend-field", "log-field", "metric", "label", "wait-cause"}
assert {kind for kind, _ in _LINES} == KINDS


def pinned(kind):
    return [rest for its_kind, rest in _LINES if its_kind == kind]


def assert_exactly_pinned(kind, found):
    expected, found = set(pinned(kind)), set(found)
    assert not expected - found, f"released, and must keep working: {sorted(expected - found)}"
    assert not found - expected, f"add to the list, if meant to be permanent: {sorted(found - expected)}"
