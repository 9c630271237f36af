"""The shapes of the values that cross between Python and Rust, for mypy.

Each `TypedDict` mirrors the Rust type of the same name, where the fields are documented. In an argument, a
key that is not required takes Rust's default. Rust's enums cross as their names, in plain strings.
`tests/gateway/test_core_types.py` fails when a Rust type and its mirror disagree.
"""
