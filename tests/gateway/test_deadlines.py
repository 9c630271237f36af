"""A reply that does not start or that stalls is ended, and one that is merely long is not."""

import asyncio

import pytest

from tests.gateway.harness import until
from tests.gateway.mock_engine import DONE, Hold, trickle


@pytest.mark.parametrize("stream", [False, True])
async def test_a_replica_that_answers_probes_but_never_generates_is_ejected(gateway, engine, stream):
    stuck, good = await engine(Hold(first_event=False)), await engine()
    client = await gateway(stuck, good, policy="round_robin", first_byte_timeout=0.3)
    reply = await client.post(stream=stream, max_tokens=1)
    assert (reply.status, reply.error["code"]) == (504, "backend_timeout")
    assert {(await client.post()).backend for _ in range(4)} == {good.url}
    await until(lambda: stuck.open == 0)


async def test_a_stream_is_cut_when_it_stalls_and_not_for_being_long(gateway, engine):
    mock = await engine(trickle(stop := asyncio.Event()))
    client = await gateway(mock, first_byte_timeout=0.5, stall_timeout=0.5)
    long = client.spawn(stream=True)
    await until(lambda: mock.open)
    mock.behaviour = Hold()
    assert (await client.post(stream=True)).cut
    stop.set()
    assert (await long).body.endswith(DONE)
    assert (await client.backend(mock))["healthy"]


async def test_the_time_for_a_reply_that_is_not_streamed_grows_with_its_output_limit(served, engine):
    mock = await engine(hold := Hold())
    client = await served(mock, first_byte_timeout=0.1, stall_timeout=0.1)
    long = client.spawn(max_tokens=4000)
    assert (await client.post(max_tokens=1)).status == 504
    hold.released.set()
    assert (await long).status == 200
