"""Values as people type them."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_QUANTITY = r"(\d+\.?\d*|\.\d+)\s*(ms|sec|min|s|m|h|d)\s*"


def parse_seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a duration, such as 30, 500ms or 1m30s")
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(f"({_QUANTITY})+", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_QUANTITY, text))
    try:
        return float(text)
    except ValueError:
        raise ValueError("expected a duration, such as 30, 500ms or 1m30s") from None


def parse_count(value: object) -> object:
    """The engines log capacities as `10,432`, and that is what gets pasted."""
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
        return value.replace(",", "")
    return value


def parse_choice(value: object) -> object:
    # YAML reads a bare `off` as false.
    if value is False:
        return "off"
    if not isinstance(value, str):
        return value
    choice = value.strip().lower().replace("-", "_")
    # The peers' name for it.
    return "prefix" if choice == "cache_aware" else choice


def normalize_url(text: str) -> str:
    """The base URL of a server, from any of the ways that clients spell it."""
    text = text.strip()
    expected = "expected a URL such as http://10.0.0.5:8000"
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port
    except ValueError:
        raise ValueError(expected) from None
    if parts.username is not None:
        raise ValueError("a URL must not hold a password, since it is shown in metrics and headers")
    plain = re.fullmatch(r"[!-~]+", text) and not parts.query and not parts.fragment
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0 or not plain:
        raise ValueError(expected)
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def check_key(key: SecretStr) -> SecretStr:
    # A key read from a file tends to end in a line break.
    text = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key must be one or more visible ASCII characters, with no spaces")
    return SecretStr(text)


def check_state_url(url: SecretStr) -> SecretStr:
    text = re.sub(r"^valkey", "redis", url.get_secret_value().strip())
    text = text if "://" in text else f"redis://{text}"
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("expected a URL such as redis://host:6379 or rediss://:PASSWORD@host:6379")
    return SecretStr(text)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Names a misspelling, and the nearest right name."""
    known = sorted(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean `{near[0]}`?" if near else f"expected one of {', '.join(known)}"
    return f"unknown {kind} `{name}`; {hint}"


Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0, le=30 * 86_400)]
Count = Annotated[int, BeforeValidator(parse_count), Field(ge=1, lt=2**32)]
Url = Annotated[str, AfterValidator(normalize_url)]
Key = Annotated[SecretStr, AfterValidator(check_key)]
