"""A tenant's key decides its priority, its share of the queue and whose cache it can hit."""

import asyncio

from tests.gateway.harness import bearer, ids, until
from tests.gateway.mock_engine import Hold

TENANTS = [
    {"name": "gold", "api_keys": ["gold-key", "spare-key"], "priority": "high"},
    {"name": "free", "api_keys": "free-key", "priority": "low"},
    {"name": "big", "api_keys": "big-key", "share": 3},
    {"name": "small", "api_keys": "small-key"},
]


async def served_in_order(client, mock, hold, requests):
    """Queues the requests behind one that runs, and gives their users in the order of their dispatch."""
    tasks = [client.spawn(headers=bearer("spare-key"))]
    await until(lambda: mock.open)
    client.headers = bearer("gold-key")
    for user, headers in requests:
        tasks.append(client.spawn(headers=headers, user=user, prompt=ids(100, len(tasks))))
        await client.until_queued(len(tasks) - 1)
    hold.released.set()
    await asyncio.gather(*tasks)
    return [seen.json["user"] for seen in mock.seen[1:]]


async def test_a_header_can_lower_a_priority_but_never_raise_it_above_the_keys(served, engine):
    mock = await engine(hold := Hold())
    client = await served(mock, tenants=TENANTS, api_key="plain-key", max_running=1)
    claims = {"x-kvgate-priority": "high", "x-kvgate-tenant": "gold"}
    requests = [
        ("free", bearer("free-key") | claims),
        ("modest", bearer("gold-key") | {"x-kvgate-priority": "low"}),
        ("plain", bearer("plain-key") | claims),
        ("gold", bearer("gold-key")),
    ]
    assert await served_in_order(client, mock, hold, requests) == ["gold", "plain", "free", "modest"]
    assert await client.metric("tenant_requests_total", tenant="gold", result="completed") == 3


async def test_tenants_are_served_in_proportion_to_their_shares(served, engine):
    mock = await engine(hold := Hold())
    client = await served(mock, tenants=TENANTS, max_running=1)
    requests = [(name, bearer(f"{name}-key")) for name in ("small", "big") for _ in range(20)]
    assert 14 <= (await served_in_order(client, mock, hold, requests))[:20].count("big") <= 16


async def test_isolated_tenants_cannot_hit_each_others_cache(served, sim):
    client = await served(sim(), tenants=TENANTS, isolate_tenants=True)
    client.headers = bearer("gold-key")

    async def cached(key, **fields):
        reply = await client.post(
            headers=bearer(key) | {"x-kvgate-tenant": "gold"}, prompt=ids(500), **fields
        )
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [await cached(key) for key in ("gold-key", "spare-key", "free-key")] == [False, True, False]
    assert not await cached("gold-key", cache_salt="mine")
    assert await client.total("matched_tokens") == 500
