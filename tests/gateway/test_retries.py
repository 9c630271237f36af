"""A request that fails before its first byte is tried on another replica, within limits."""

import asyncio

import pytest
from aiohttp import web

from tests.gateway.harness import until
from tests.gateway.mock_engine import DONE, EVENT, Hold, answer, hang_up, open_stream, status


async def full_queue(request, seen):
    reply = await open_stream(request)
    await reply.write(b'data: {"error": {"message": "The request queue is full.", "code": 503}}\n\n' + DONE)
    return reply


async def silent_after_headers(request, seen):
    await open_stream(request)
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    "failure", [status(429), status(500), status(503), hang_up, full_queue, silent_after_headers]
)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(gateway, engine, failure):
    bad, good = await engine(failure), await engine()
    client = await gateway(bad, good, policy="round_robin")
    reply = await client.post(stream=True)
    assert (reply.status, reply.backend, reply.body) == (200, good.url, EVENT + DONE)
    assert bad.seen
    assert await client.metric("retries_total") == 1
    await client.until_idle()


async def test_a_request_that_crashes_engines_does_not_visit_them_all(served, engine):
    async def crash(request, seen):
        if "poison" not in seen.json:
            return await answer(request, seen)
        crashing.append(asyncio.create_task(next(m for m in mocks if seen in m.seen and m.open).stop()))
        return await asyncio.sleep(60)

    mocks, crashing = [await engine(crash) for _ in range(4)], []
    client = await served(*mocks, policy="round_robin")
    for _ in mocks:
        await client.post()
    assert (await client.post(poison=True)).error["code"] == "backend_failed"
    assert len(crashing) == 2
    assert (await client.post()).status == 200


async def test_retries_cannot_multiply_the_load_on_a_failing_fleet(served, engine):
    mocks = [await engine(status(503)) for _ in range(3)]
    client = await served(*mocks)
    replies = await asyncio.gather(*(client.post() for _ in range(600)))
    assert {reply.status for reply in replies} == {503}
    assert await client.metric("retries_denied_total") > 0
    assert sum(len(mock.seen) for mock in mocks) < 2 * 600


async def test_a_retry_is_not_refused_for_missing_its_target(served, engine):
    async def hang_up_late(request, seen):
        await asyncio.sleep(0.5)
        return await hang_up(request, seen)

    good = await engine(hold := Hold())
    client = await served(good, await engine(hang_up_late), policy="round_robin", ttft_target=0.3)
    requests = [client.spawn()]
    await until(lambda: good.open == 1)
    requests.append(client.spawn())
    await until(lambda: good.open == 2)
    hold.released.set()
    assert [reply.status for reply in await asyncio.gather(*requests)] == [200, 200]
