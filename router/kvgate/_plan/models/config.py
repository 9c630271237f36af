"""Checked access to the values of a config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvgate._support.errors import UserError

#: Far above any real dimension or context, and low enough that products of them stay printable.
MAX_DIMENSION = 1 << 31


class MissingKeyError(UserError):
    """The config lacks a value. Some figures can do without it, so callers may catch this."""


@dataclass(frozen=True)
class Config:
    """A config.json, or one section of it.

    Where a method takes several keys, they are the names that different model families give to one value.
    """

    values: Mapping[str, Any]

    def find(self, *keys: str) -> int | None:
        """The count under the first of `keys` that is set. Null, 0 and -1 mean that a feature is off."""
        for key in keys:
            value = self.values.get(key)
            if value is None or value in (0, -1):
                continue
            if type(value) not in (int, float) or not 0 < value <= MAX_DIMENSION or value != int(value):
                raise UserError(f"config.json: {key} should be a positive whole number, not {value!r}.")
            return int(value)
        return None

    def need(self, *keys: str) -> int:
        """As `find`, for a value without which the caller cannot go on."""
        value = self.find(*keys)
        if value is None:
            raise MissingKeyError(f"config.json has no positive {keys[0]}.")
        return value

    def text(self, *keys: str) -> str:
        return next((value for key in keys if isinstance(value := self.values.get(key), str)), "")

    def items(self, *keys: str) -> list[Any]:
        return next((value for key in keys if isinstance(value := self.values.get(key), list)), [])

    def section(self, *keys: str) -> "Config":
        return Config(next((value for key in keys if isinstance(value := self.values.get(key), dict)), {}))

    @property
    def layers(self) -> int:
        return self.need("num_hidden_layers", "n_layer", "num_layers")

    @property
    def hidden(self) -> int:
        """The width of the hidden state."""
        return self.need("hidden_size", "n_embd", "n_embed")

    @property
    def heads(self) -> int:
        return self.need("num_attention_heads", "n_head")

    @property
    def head_dim(self) -> int:
        return self.find("head_dim", "attention_head_dim", "kv_channels") or max(1, self.hidden // self.heads)

    @property
    def vocabulary(self) -> int:
        return self.need("vocab_size", "padded_vocab_size")

    @property
    def mlp_width(self) -> int:
        return self.find("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * self.hidden
