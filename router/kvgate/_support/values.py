"""Reads durations and URLs in the ways that people write them."""

import re
from urllib.parse import urlsplit

SECONDS_PER_DAY = 86_400
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": SECONDS_PER_DAY}
_NUMBER_AND_UNIT = r"(\d+\.?\d*|\.\d+)\s*(ms|sec|min|s|m|h|d)\s*"
_EXPECTED_DURATION = "expected a duration, such as 30, 500ms or 1m30s"
_EXPECTED_URL = "expected a URL such as http://10.0.0.5:8000"


def parse_seconds(value: object) -> object:
    """Turns text such as `1m30s` into seconds. Other types are returned unchanged, for pydantic to check."""
    if isinstance(value, bool):
        raise ValueError(_EXPECTED_DURATION)
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(f"({_NUMBER_AND_UNIT})+", text):
        parts = re.findall(_NUMBER_AND_UNIT, text)
        return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    try:
        return float(text)
    except ValueError:
        raise ValueError(_EXPECTED_DURATION) from None


def normalize_url(text: str) -> str:
    """The base URL of a server. The scheme may be left out, and a final `/v1` or slash is dropped."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port
    except ValueError:
        raise ValueError(_EXPECTED_URL) from None
    if parts.username is not None:
        raise ValueError("a URL must not hold a password, since it is shown in metrics and headers")
    is_visible_ascii = re.fullmatch(r"[!-~]+", text)
    has_server = parts.scheme in ("http", "https") and parts.hostname and port != 0
    if not is_visible_ascii or not has_server or parts.query or parts.fragment:
        raise ValueError(_EXPECTED_URL)
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"
