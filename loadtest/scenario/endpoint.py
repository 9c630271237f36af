"""Asks the server under test for its model and context length."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

SMALLEST_CONTEXT = 512
#: For a model whose card has no `max_model_len`.
_ASSUMED_CONTEXT = 2048
# Prompts sized for a context of 128K would each take seconds to prefill, and swamp a default run.
_LARGEST_DEFAULT_CONTEXT = 8192


class EndpointError(Exception):
    """The server cannot be tested as asked. The message is for the user."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server, and the model that a scenario asks it for."""

    url: str
    engine: str
    model: str
    #: The tokens, prompt and reply together, that scenarios size their requests for.
    context: int
    headers: dict[str, str]


def base_url(address: str | None) -> str:
    """The address without a closing slash or `/v1`, with which an OpenAI client's base URL ends."""
    if not address:
        raise EndpointError("name the server to test, as in -H http://127.0.0.1:8080")
    try:
        parts = urlsplit(address)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment or parts.username:
        raise EndpointError(f"{address!r} is not a server's address, such as http://127.0.0.1:8080")
    return address.rstrip("/").removesuffix("/v1")


def discover(address: str | None, key: str = "", model: str = "", context: int = 0) -> Endpoint:
    """Reads the server's model list. Without `model` and `context`, its first card gives them."""
    url = base_url(address)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    cards = _cards(url, headers)
    if model and model not in cards:
        raise EndpointError(f"{url} does not serve {model!r}. It serves: {', '.join(cards)}")
    card = cards[model or next(iter(cards))]
    limit = card.get("max_model_len")
    if limit and context > limit:
        raise EndpointError(f"--context is {context:,}, but {card['id']} takes at most {limit:,} tokens")
    context = context or min(limit or _ASSUMED_CONTEXT, _LARGEST_DEFAULT_CONTEXT)
    if context < SMALLEST_CONTEXT:
        raise EndpointError(
            f"the scenarios need a context of {SMALLEST_CONTEXT} tokens or more, not {context}"
        )
    return Endpoint(url, card.get("owned_by") or "unknown", card["id"], context, headers)


def _cards(url: str, headers: dict[str, str]) -> dict[str, dict[str, Any]]:
    route = f"{url}/v1/models"
    # The load itself ignores proxy variables, so this must too.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(route, headers=headers), timeout=30) as reply:
            body = reply.read()
    except urllib.error.HTTPError as error:
        advice = ": the API key is missing or wrong" if error.code in (401, 403) else ""
        raise EndpointError(f"{route} answered {error.code}{advice}") from None
    except (OSError, http.client.HTTPException) as error:
        raise EndpointError(f"cannot reach {route}: {getattr(error, 'reason', error)}") from None
    try:
        cards = {card["id"]: card for card in json.loads(body)["data"]}
    except (ValueError, KeyError, TypeError):
        raise EndpointError(f"{route} did not answer with a list of models") from None
    if not cards:
        raise EndpointError(f"{route} lists no model")
    return cards
