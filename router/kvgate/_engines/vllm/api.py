"""vLLM, which tells all through `/metrics` and `/v1/models`."""

from dataclasses import replace
from typing import Any

from kvgate._engines.base import MAX_RANKS, Adapter, Client, Cost, Facts, Reading, UnexpectedReply, whole
from kvgate._engines.vllm.hybrids import cost_of

_LOAD = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:generation_tokens_total": "generated_tokens",
    "vllm:prefix_cache_queries_total": "prompt_tokens",
    "vllm:prefix_cache_hits_total": "cached_tokens",
}


async def describe(client: Client, cards: list[dict[str, Any]]) -> Facts:
    context = whole(cards[0].get("max_model_len")) if cards else None
    facts = Facts("vllm", context=context, max_prompt=context and context - 1, completion_tokens=16)
    try:
        samples = await client.metrics("vllm:cache_config_info", "vllm:num_requests_running")
    except UnexpectedReply:
        samples = []
    if not samples and not (cards and cards[0].get("owned_by") == "vllm"):
        raise UnexpectedReply("/metrics has nothing of vLLM's")
    ranks = sorted({whole(sample.labels.get("engine"), 0) or 0 for sample in samples} or {0})[:MAX_RANKS]
    cache = next((sample.labels for sample in samples if sample.name == "vllm:cache_config_info"), {})
    block, blocks = whole(cache.get("block_size")), whole(cache.get("num_gpu_blocks"))
    tokens, source = whole(cache.get("kv_cache_size_tokens")), "kv_cache_size_tokens"
    if tokens is None and block and blocks:
        # Every rank's line has the sum of all ranks' blocks.
        tokens, source = blocks // len(ranks) * block, "num_gpu_blocks"
    block = block or 16
    # A model with no KV cache, such as an encoder, reports a token block.
    if tokens is None or tokens <= block:
        tokens, source = None, "unknown"
    cost = None
    if (
        tokens
        and blocks
        and context
        and source == "kv_cache_size_tokens"
        and "kv_cache_max_concurrency" in cache
    ):
        # That figure is the full-length requests that fit, times the context.
        pool = blocks // len(ranks)
        has_states = whole(cache.get("mamba_block_size")) is not None
        cost = cost_of(max(round(pool * context / tokens), 1), context, block, has_states)
        cost = cost and replace(cost, scale=pool * block / tokens)
    caches = cache.get("enable_prefix_caching") != "False"
    return replace(
        facts,
        ranks=tuple(ranks),
        kv_tokens=tokens,
        kv_source=source,
        held_back=block,
        block=block,
        cost=cost or Cost(),
        cache_ratio=float(caches),
        shares_prefixes=caches,
    )


async def read(client: Client) -> Reading:
    samples = await client.metrics("process_start_time_seconds", "vllm:gpu_cache_usage_perc", *_LOAD)
    reading = Reading()
    reading.add(samples, _LOAD, "engine")
    # The name up to 0.11. Some releases export both.
    if all(load.kv_usage is None for load in reading.loads.values()):
        reading.add(samples, {"vllm:gpu_cache_usage_perc": "kv_usage"}, "engine")
    return reading


ADAPTER = Adapter("vllm", describe, read)
