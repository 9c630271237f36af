"""Finds out which engine a server is, and what it can hold."""

import json
from typing import Any

from kvgate._engines.base import Adapter, Client, Facts, UnexpectedReply, objects, whole
from kvgate._engines.llama import api as llama
from kvgate._engines.sglang import api as sglang
from kvgate._engines.vllm import api as vllm

ADAPTERS = (vllm.ADAPTER, sglang.ADAPTER, llama.ADAPTER)
MAX_MODELS = 10_000


async def list_models(client: Client) -> list[dict[str, Any]]:
    """The model cards, base models first."""
    cards = objects((await client.json("/v1/models")).get("data"))
    named = [card for card in cards if isinstance(card.get("id"), str) and _can_repeat(card)][:MAX_MODELS]
    return sorted(named, key=lambda card: card.get("parent") is not None)


async def detect(client: Client, cards: list[dict[str, Any]]) -> tuple[Adapter | None, Facts]:
    """A proxy may have rewritten the cards, so if they name no known owner each adapter has a try."""
    card = cards[0] if cards else {}
    for adapter in [a for a in ADAPTERS if a.owner == card.get("owned_by")] or ADAPTERS:
        try:
            return adapter, await adapter.describe(client, cards)
        except UnexpectedReply:
            continue
    return None, Facts(context=whole(card.get("max_model_len")))


def _can_repeat(card: dict[str, Any]) -> bool:
    """Python reads NaN and half a surrogate pair, which the gateway's own replies could not then hold."""
    try:
        return bool(json.dumps(card, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        return False
