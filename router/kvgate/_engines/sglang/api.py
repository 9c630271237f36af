"""SGLang, which tells its capacity and load with no flag, and its counters with `--enable-metrics`."""

from typing import Any

from kvgate._engines.base import (
    MAX_RANKS,
    Adapter,
    Client,
    Facts,
    Load,
    Reading,
    UnexpectedReply,
    objects,
    whole,
)

_COUNTERS = {
    "sglang:num_retracted_requests_total": "preemptions",
    "sglang:generation_tokens_total": "generated_tokens",
    "sglang:prompt_tokens_total": "prompt_tokens",
    "sglang:cached_tokens_total": "cached_tokens",
}
_GAUGES = {
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:token_usage": "kv_usage",
}


async def describe(client: Client, cards: list[dict[str, Any]]) -> Facts:
    try:
        info = await client.json("/server_info")
    except UnexpectedReply as error:
        if error.status != 404:
            raise
        info = await client.json("/get_server_info")
    tokens = whole(info.get("max_total_num_tokens"))
    if tokens is None:
        raise UnexpectedReply("/server_info has no max_total_num_tokens")
    ranks = min(whole(info.get("dp_size")) or 1, MAX_RANKS)
    # The top-level `max_running_requests` only echoes the flag, which is for all ranks together.
    limits = [
        whole(state.get("effective_max_running_requests_per_dp"))
        for state in objects(info.get("internal_states"))
    ]
    max_running = min(filter(None, limits), default=(whole(info.get("max_running_requests")) or 0) // ranks)
    caches = not info.get("disable_radix_cache")
    host_cache = (whole(info.get("hicache_ratio")) or 1) if info.get("enable_hierarchical_cache") else 1
    max_prompt = whole(info.get("max_req_input_len"))
    role = info.get("disaggregation_mode")
    split = f"it is a {role}-only worker, and each replica must do both prefill and decode"
    return Facts(
        "sglang",
        ranks=tuple(range(ranks)),
        kv_tokens=tokens,
        kv_source="max_total_num_tokens",
        block=whole(info.get("page_size")) or 1,
        cache_ratio=host_cache if caches else 0,
        shares_prefixes=caches,
        context=whole(info.get("max_req_len")) or (max_prompt and max_prompt + 6),
        max_prompt=None if info.get("allow_auto_truncate") else max_prompt,
        max_running=max_running or None,
        completion_tokens=16,
        abort_lag=(0.2, 4.0),
        # Its `/health` generates a token, and takes a second or more.
        probe_path="/ready",
        unusable=split if role in ("prefill", "decode") else None,
    )


async def read(client: Client) -> Reading:
    reading = Reading()
    try:
        document = await client.json("/v1/loads")
    except UnexpectedReply:
        document = {}
    reading.started = whole(document.get("process_start_time"))
    for entry in objects(document.get("loads"))[:MAX_RANKS]:
        used, total = whole(entry.get("num_used_tokens"), 0), whole(entry.get("max_total_num_tokens"))
        # On a hybrid model this is the fullest of its pools.
        fullest = entry.get("token_usage")
        shares = [used / total] if total and used is not None else []
        shares += [fullest] if isinstance(fullest, float) and 0 <= fullest <= 1 else []
        reading.loads[whole(entry.get("dp_rank"), 0) or 0] = Load(
            running=whole(entry.get("num_running_reqs"), 0),
            waiting=whole(entry.get("num_waiting_reqs"), 0),
            kv_usage=max(shares, default=None),
        )
    fields = _COUNTERS if reading.loads else _COUNTERS | _GAUGES
    try:
        samples = await client.metrics("sglang:num_running_reqs", *fields)
    except UnexpectedReply:
        return reading
    # Each tensor- and pipeline-parallel rank may repeat its scheduler's figures.
    firsts = [s for s in samples if s.labels.get("tp_rank", "0") == "0" == s.labels.get("pp_rank", "0")]
    reading.add(firsts, fields, "dp_rank")
    for load in reading.loads.values() if samples else ():
        # These counters are absent until they first rise.
        load.preemptions = load.preemptions or 0
        if load.prompt_tokens is not None:
            load.cached_tokens = load.cached_tokens or 0
    return reading


ADAPTER = Adapter("sglang", describe, read)
