"""Reads the YAML config file."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

VERSION = 1
SIZE_LIMIT = 16 << 20


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML lets a repeated key silently replace the first."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings. Raises `ValueError` with the file's name, and the line where there is one."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(SIZE_LIMIT + 1)
        if len(content) > SIZE_LIMIT:
            raise ValueError(f"{path} is over {SIZE_LIMIT} bytes, too large for a config file")
        # Given bytes, PyYAML honours a byte order mark.
        values = yaml.load(content, _Loader)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"{path} is not text in UTF-8") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `name: value` pairs")
    version = values.pop("version", VERSION)
    if str(version) not in (str(VERSION), f"{VERSION}.0"):
        raise ValueError(f"{path} has version {version}, and this kvgate reads version {VERSION}")
    # A template that left a key empty must not open the gateway to all.
    if "api_key" in values and values["api_key"] is None:
        raise ValueError(f"{path}: `api_key` has no value; give it one, or take the line out")
    # Keys are often copied from flags.
    named = {str(name).replace("-", "_"): value for name, value in values.items()}
    if len(named) < len(values):
        raise ValueError(f"{path} has a setting twice, once with `-` and once with `_`")
    return named
