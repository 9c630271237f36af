"""Turns settings into flags, and flags into settings."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ByteSize, ValidationError

from kvgate._config.settings import Settings
from kvgate._support.errors import UserError

#: By the last word of a setting's name.
_METAVARS = {
    **dict.fromkeys(["target", "timeout"], "SECONDS"),
    **dict.fromkeys(["size", "tokens", "running", "connections"], "N"),
    "key": "KEY",
    "backends": "URL",
    "routes": "PATH",
    "url": "URL",
    "discover": "URL",
    "namespace": "NAME",
}


def add_settings(parser: argparse._ActionsContainer, names: Iterable[str] = Settings.model_fields) -> None:
    """A setting with no description has no flag. A flag left out leaves the other sources in force."""
    for name in names:
        field = Settings.model_fields[name]
        if field.description is None:
            continue
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": field.description}
        flag, default, kind = "--" + name.replace("_", "-"), field.default, field.annotation
        options["metavar"] = _METAVARS.get(name.rpartition("_")[2], name.upper())
        if kind is bool:
            parser.add_argument(
                flag, action="store_true", **{k: v for k, v in options.items() if k != "metavar"}
            )
        elif get_origin(kind) is list:
            parser.add_argument(flag.removesuffix("s"), action="append", **options)
        else:
            if get_origin(kind) is Literal:
                options["metavar"] = "|".join(get_args(kind))
            elif Path in get_args(kind):
                options["metavar"] = "FILE"
            elif isinstance(default, ByteSize):
                default, options["metavar"] = default.human_readable(), "BYTES"
            if default is not None:
                options["help"] += f" (default: {default})"
            parser.add_argument(flag, **options)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in Settings.model_fields}


def load_settings(given: dict[str, Any]) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        raise UserError(describe_errors(error)) from None
    except ValueError as error:
        raise UserError(str(error)) from None


def describe_errors(error: ValidationError) -> str:
    def describe(where: tuple[int | str, ...], message: str) -> str:
        place = ", ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in where)
        message = message.removeprefix("Value error, ")
        return f"{place}: {message}" if place else message

    return "\n".join(describe(problem["loc"], problem["msg"]) for problem in error.errors())
