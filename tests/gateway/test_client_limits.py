"""No client can make the gateway keep an unbounded amount of anything."""

import asyncio

import pytest

from tests.gateway.harness import head, until
from tests.gateway.mock_engine import Hold


async def test_names_that_clients_make_up_create_no_metric_series(gateway, engine):
    client = await gateway(await engine())
    await client.post()
    before = {(sample.name, *sample.labels.values()) for sample in await client.samples()}
    for batch in range(0, 5000, 100):
        names = [f"name-{number}" for number in range(batch, batch + 100)]
        await asyncio.gather(
            *(client.post(model=name) for name in names), *(client.get(f"/{name}") for name in names)
        )
        await client.post(headers={"x-kvgate-tenant": names[0], "x-session-id": names[0]})
    assert {(sample.name, *sample.labels.values()) for sample in await client.samples()} == before


async def test_a_slow_upload_is_refused(gateway, engine):
    client = await gateway(await engine(), client_timeout=0.3)
    reader, writer = await client.dial(head(1000) + b"{")

    async def dribble():
        for _ in range(900):
            await asyncio.sleep(0.05)
            writer.write(b" ")

    dribbling = asyncio.create_task(dribble())
    assert b" 408 " in await reader.readline()
    dribbling.cancel()
    writer.close()


async def test_request_headers_are_limited_in_size_and_in_time(served, engine):
    client = await served(await engine(), client_timeout=0.3)
    assert (await client.post(headers={"cookie": "x" * 7000, "x-more": "y" * 7000})).status == 200
    for start, expected in [(head(0, f"cookie: {'x' * 100_000}\r\n"), b"HTTP/1.1 431"), (head(0)[:20], b"")]:
        reader, writer = await client.dial(start)
        assert (await reader.read())[:12] == expected
        writer.close()


async def test_past_the_connection_limit_requests_are_refused_and_probes_still_answered(served, engine):
    mock = await engine(Hold())
    client = await served(mock, max_connections=5)
    connections = [await client.dial() for _ in range(5)]
    await until(lambda: mock.open == 5)
    assert (await client.post()).error["code"] == "too_many_connections"
    assert (await client.get("/health")).status == 200
    for _, writer in connections:
        writer.close()


@pytest.mark.parametrize("uploading", [False, True])
async def test_the_bytes_of_all_bodies_together_are_bounded(served, engine, uploading):
    mock = await engine(Hold())
    client = await served(mock, max_running=1, queue_bytes=250_000, max_body_size=200_000)
    if uploading:
        connections = [await client.dial(head(150_000) + b" " * 149_000) for _ in range(3)]
    else:
        connections = [await client.dial(padding="x" * 100_000) for _ in range(3)]
        await client.until_queued(2)

    async def is_refused():
        # While the uploads are still arriving, the unknown model gets a quick answer of another kind.
        reader, writer = await client.dial(padding="x" * 100_000, model="unknown" if uploading else "m")
        line = await reader.readline()
        writer.close()
        return b" 429 " in line

    await until(is_refused)
    for _, writer in connections:
        writer.close()
    await client.until_idle()
