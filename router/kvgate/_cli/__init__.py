"""The `kvgate` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""

from kvgate._cli.entry import main

__all__ = ["main"]
