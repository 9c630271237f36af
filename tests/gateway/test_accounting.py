"""The ledger counts every request, once, for exactly as long as its engine has it."""

import asyncio
import random

import pytest

from tests.gateway.harness import ids, until, words
from tests.gateway.mock_engine import Hold, answer


async def test_a_thousand_cancellations_at_any_point_leave_nothing_behind(gateway, engine):
    holds = [Hold(), Hold(first_event=False)]
    mock = await engine(lambda request, seen: holds[len(mock.seen) % 2](request, seen))
    client, chance = await gateway(mock, max_running=40), random.Random(1)

    async def leave(number):
        _, writer = await client.dial(prompt=ids(200, number), stream=number % 3 > 0)
        await asyncio.sleep(chance.random() * 0.2)
        writer.close()

    for first in range(0, 1000, 100):
        await asyncio.gather(*map(leave, range(first, first + 100)))
    await client.until_idle()
    await until(lambda: mock.open == 0)
    assert 40 <= len(mock.seen) < 1000, "some should have left the queue, and some the engine"
    assert await client.metric("requests_total", outcome="cancelled") >= len(mock.seen)


async def test_probes_do_not_change_the_count_of_requests_in_flight(gateway, engine):
    mock = await engine(hold := Hold())
    client = await gateway(mock)
    streams = [client.spawn(stream=True) for _ in range(20)]
    await until(lambda: mock.open == 20)
    last = mock.probes + 20
    while mock.probes < last:
        assert await client.total("in_flight_requests") == 20
    hold.released.set()
    assert not any(reply.cut for reply in await asyncio.gather(*streams))


TEXT = words(300)
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/messages", {"messages": MESSAGES}),
        ("/v1/responses", {"input": TEXT}),
        ("/v1/embeddings", {"input": TEXT}),
        ("/v1/rerank", {"query": "which?", "documents": [TEXT]}),
        ("/generate", {"text": TEXT, "sampling_params": {"max_new_tokens": 8}}),
        ("/v1/listed", {"input": TEXT}),
    ],
)
async def test_every_route_is_counted_and_spread(served, engine, path, fields):
    mocks = [await engine(Hold()) for _ in range(4)]
    client = await served(*mocks, routes=["/v1/listed"])
    requests = [client.spawn(path, **fields) for _ in range(64)]
    await until(lambda: sum(mock.open for mock in mocks) == 64)
    for mock in mocks:
        backend = await client.backend(mock)
        assert 8 <= mock.open == backend["in_flight_requests"] <= 24
        assert backend["in_flight_tokens"] >= 300
    for request in requests:
        request.cancel()


async def test_a_request_that_sends_nothing_stays_charged(gateway, engine):
    """No timeout may release a request that its engine still runs. The core's tests let a day pass."""
    mock = await engine(hold := Hold(first_event=False))
    client = await gateway(mock, max_running=1, queue_timeout=0.2, stall_timeout=0.1, client_timeout=1)
    silent = client.spawn()
    await until(lambda: mock.open)
    await asyncio.sleep(1.2)
    assert (await client.post()).error["code"] == "queue_timeout"
    hold.released.set()
    assert (await silent).status == 200
    assert len(mock.seen) == 1


async def test_hanging_up_right_after_the_body_leaves_nothing_behind(gateway, engine):
    """A server may drop a request whose client has already gone, so most leave a moment after the body."""
    mock = await engine(Hold(first_event=False))
    client = await gateway(mock)
    for number in range(300):
        _, writer = await client.dial(stream=number % 2 == 0)
        await asyncio.sleep(number % 5 / 2000)
        writer.close()
    # Connections are accepted in order, so once this request runs, the gateway has met all the others.
    _, last = await client.dial(user="last")
    await until(lambda: any(seen.json.get("user") == "last" for seen in mock.seen))
    last.close()
    await client.until_idle()
    await until(lambda: mock.open == 0)
    admitted_then_left = await client.metric("requests_total", outcome="cancelled")
    assert admitted_then_left >= max(len(mock.seen), 30), (
        "too few were admitted for the test to mean anything"
    )


async def test_max_running_limits_concurrency_however_slowly_requests_arrive(gateway, engine):
    mock = await engine(hold := Hold())
    client, streams = await gateway(mock, max_running=10), []
    for _ in range(50):
        streams.append(client.spawn(stream=True))
        await asyncio.sleep(0.025)
    await client.until_queued(40)
    hold.released.set()
    assert {reply.status for reply in await asyncio.gather(*streams)} == {200}
    assert mock.most_open == 10


async def test_a_burst_fills_replicas_evenly_and_no_further_whatever_their_metrics_say(gateway, engine):
    hold = Hold()
    mocks = [await engine(hold, kv_tokens=10_016) for _ in range(4)]
    for mock in mocks:
        mock.gauges = {"kv_cache_usage_perc": 0, "num_requests_running": 0}
    client = await gateway(*mocks)
    burst = [client.spawn(prompt=ids(896, n), max_tokens=96) for n in range(200)]
    await client.until_queued(160)
    await until(lambda: [mock.open for mock in mocks] == [10] * 4)
    hold.released.set()
    assert {reply.status for reply in await asyncio.gather(*burst)} == {200}
    assert [mock.most_open for mock in mocks] == [10] * 4


async def test_a_single_slot_serves_every_waiting_client_that_has_not_left(gateway, engine):
    """No wake-up may be missed. The core's tests check, on their own clock, that the slot never idles."""
    mock = await engine(hold := Hold())
    client = await gateway(mock, max_running=1)
    first = client.spawn()
    await until(lambda: mock.open)
    requests = [client.spawn(user=n) for n in range(1000)]
    await client.until_queued(1000)
    for request in requests[::10]:
        request.cancel()
    await client.until_queued(900)
    mock.behaviour = answer
    hold.released.set()
    replies = await asyncio.gather(first, *(r for n, r in enumerate(requests) if n % 10))
    assert {reply.status for reply in replies} == {200}
    assert sorted(seen.json["user"] for seen in mock.seen[1:]) == [n for n in range(1000) if n % 10]
    assert mock.most_open == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_learns_that_its_client_has_left(gateway, engine, stream):
    mock = await engine(Hold(first_event=False))
    client = await gateway(mock, max_running=1)
    _, running = await client.dial(stream=stream)
    await until(lambda: mock.open)
    _, queued = await client.dial(stream=stream)
    await client.until_queued(1)
    queued.close()
    await client.until_queued(0)
    running.close()
    await client.until_idle()
    assert (mock.open, len(mock.seen)) == (0, 1)


async def test_a_thousand_streams_run_at_once_and_probes_continue(gateway, engine):
    hold = Hold()
    mocks = [await engine(hold) for _ in range(2)]
    client = await gateway(*mocks)
    streams = [client.spawn(prompt=words(20, n), stream=True) for n in range(1000)]
    await until(lambda: sum(mock.open for mock in mocks) == 1000)
    probes = mocks[0].probes
    await until(lambda: mocks[0].probes > probes)
    hold.released.set()
    assert all(reply.status == 200 and not reply.cut for reply in await asyncio.gather(*streams))
