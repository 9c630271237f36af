"""Reads the YAML config file."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

_FORMAT_VERSION = 1
_MAX_FILE_BYTES = 16 << 20


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Refuses a repeated key, which PyYAML would let replace the first without a word."""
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
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError(f"{path} is over {_MAX_FILE_BYTES} bytes, too large for a config file")
        # Given bytes, PyYAML honours a byte order mark.
        values = yaml.load(content, _UniqueKeyLoader)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold an API key.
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
    version = values.pop("version", _FORMAT_VERSION)
    if str(version) not in (str(_FORMAT_VERSION), f"{_FORMAT_VERSION}.0"):
        raise ValueError(f"{path} has version {version}, and this kvgate reads version {_FORMAT_VERSION}")
    # An empty `api_key:` is usually a template's unset variable. Read as "no key", it would open the gateway.
    if "api_key" in values and values["api_key"] is None:
        raise ValueError(f"{path}: `api_key` has no value; give it one, or take the line out")
    # Names are often copied from flags, dashes included.
    named = {str(name).replace("-", "_"): value for name, value in values.items()}
    if len(named) < len(values):
        raise ValueError(f"{path} has a setting twice, once with `-` and once with `_`")
    return named
