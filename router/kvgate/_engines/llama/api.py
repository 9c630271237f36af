"""llama-server, which fails every running request when its pool runs out."""

from typing import Any

from kvgate._engines.base import Adapter, Client, Facts, Reading, UnexpectedReply, whole


async def describe(client: Client, cards: list[dict[str, Any]]) -> Facts:
    props = await client.json("/props")
    defaults = props.get("default_generation_settings")
    context = whole(defaults.get("n_ctx")) if isinstance(defaults, dict) else None
    if context is None:
        raise UnexpectedReply("/props has no n_ctx")
    return Facts(
        "llama-server",
        # Its slots may share one pool of this size or have one each, and it does not say which.
        kv_tokens=context,
        kv_source="n_ctx",
        block=1,
        shares_prefixes=False,
        context=context,
        max_prompt=context - 1,
        max_running=whole(props.get("total_slots")),
        abort_lag=(0.1, 2.0),
        tokenizes=False,
    )


async def read(client: Client) -> Reading:
    # It reports no KV use, a scrape waits for prefill, and being polled delays its aborts.
    return Reading()


ADAPTER = Adapter("llamacpp", describe, read)
