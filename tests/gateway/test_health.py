"""A broken replica is taken out, a busy one is not, and retries stay in bounds."""

import asyncio

import pytest
from aiohttp import web

from tests.gateway.harness import until, words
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


async def test_clients_errors_blame_no_one_and_hide_nothing(served, engine):
    """Row 32."""
    flaky, good = await engine(status(400)), await engine(status(400))
    client = await served(flaky, good, policy="round_robin")
    assert {(await client.post()).status for _ in range(100)} == {400}
    assert await client.metric("backend_healthy") == 2
    good.behaviour = answer
    flaky.behaviour = lambda request, seen: status([400, 500][len(flaky.seen) % 2])(request, seen)
    for _ in range(30):
        await client.post()
    assert "ejected" in (await client.backend(flaky))["problem"]
    assert (await client.post()).backend == good.url


async def test_an_ejected_replica_is_tried_with_one_request_and_eased_back_in(served, engine):
    flaky, good = await engine(status(500)), await engine(hold := Hold())
    hold.released.set()
    client = await served(flaky, good, policy="round_robin")
    assert {(await client.post()).status for _ in range(12)} == {200}
    await client.until_backend(flaky, healthy=False)
    await client.until_backend(flaky, healthy=True)
    hold.released.clear()
    flaky.behaviour = hold
    burst = [client.spawn(prompt=words(10, n)) for n in range(40)]
    await until(lambda: (flaky.open, good.open) == (1, 39))
    hold.released.set()
    await asyncio.gather(*burst)
    assert flaky.url in {(await client.post()).backend for _ in range(4)}


async def test_the_last_replica_of_a_model_is_never_ejected(served, engine):
    mock = await engine(status(500))
    client = await served(mock, await engine(models=["other"]))
    assert {(await client.post()).status for _ in range(20)} == {500}
    mock.behaviour = answer
    assert (await client.post()).status == 200


@pytest.mark.parametrize("code", [429, 503])
async def test_a_full_replica_serves_again_as_soon_as_it_can(served, engine, code):
    """Row 33."""
    mocks = [await engine(status(code)) for _ in range(2)]
    client = await served(*mocks, policy="round_robin")
    assert {(await client.post()).status for _ in range(8)} == {code}
    assert await client.metric("backend_healthy") == 2
    for mock in mocks:
        mock.behaviour = answer
    assert (await client.post()).status == 200


def trickle(stop):
    async def behaviour(request, seen):
        reply = await open_stream(request)
        while not stop.is_set():
            await reply.write(EVENT)
            await asyncio.sleep(0.005)
        await reply.write(DONE)
        return reply

    return behaviour


async def test_probes_that_time_out_count_only_when_nothing_is_generated(served, engine, monkeypatch):
    """Row 34."""
    monkeypatch.setattr("kvgate._control.replica.READ_TIMEOUT_SECONDS", 0.25)
    monkeypatch.setattr("kvgate._control.replica.RECENT_GENERATION_SECONDS", 0.5)
    mock = await engine(trickle(stop := asyncio.Event()))
    client = await served(mock)
    stream = client.spawn(stream=True)
    await until(lambda: mock.open)
    mock.pages["/health"] = lambda request: asyncio.sleep(60)
    last = mock.probes + 6
    while mock.probes < last:
        assert (await client.backend(mock))["healthy"]
    stop.set()
    assert (await stream).body.endswith(DONE)
    await client.until_backend(mock, healthy=False, problem="no answer: timed out")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_replica_that_answers_probes_but_never_generates_is_ejected(gateway, engine, stream):
    """Row 35."""
    stuck, good = await engine(Hold(first_event=False)), await engine()
    client = await gateway(stuck, good, policy="round_robin", first_byte_timeout=0.3)
    reply = await client.post(stream=stream, max_tokens=1)
    assert (reply.status, reply.error["code"]) == (504, "backend_timeout")
    assert {(await client.post()).backend for _ in range(4)} == {good.url}
    await until(lambda: stuck.open == 0)


async def test_a_stream_is_cut_when_it_stalls_and_not_for_being_long(gateway, engine):
    """Row 35."""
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


async def test_a_replica_may_start_after_the_gateway(gateway, engine):
    mock = await engine()
    await mock.stop()
    client = await gateway(mock)
    assert [(await client.get(path)).status for path in ("/health", "/ready")] == [200, 503]
    assert (await client.post()).error["code"] == "no_backend"
    assert "Connection refused" in (await client.backend(mock))["problem"]
    mock.pages["/health"] = 503
    await mock.start()
    await client.until_backend(mock, healthy=False, problem="/health answered 503")
    del mock.pages["/health"]
    await client.until_backend(mock, healthy=True)
    assert ((await client.get("/ready")).status, (await client.post()).status) == (200, 200)


async def test_a_request_that_every_engine_fails_on_ejects_none(served, engine):
    client = await served(*[await engine(status(500)) for _ in range(3)])
    assert {(await client.post()).status for _ in range(30)} == {500}
    assert await client.metric("backend_healthy") == 3


async def test_a_replica_that_has_lost_its_routes_is_ejected(served, engine):
    lost = await engine(status(404))
    client = await served(lost, await engine(), policy="round_robin")
    assert {(await client.post()).status for _ in range(12)} == {200}
    assert (await client.backend(lost))["ejected"]


async def test_an_error_in_the_middle_of_a_stream_counts_as_a_failure(served, engine):
    async def fail_midway(request, seen):
        reply = await open_stream(request)
        await reply.write(EVENT + b'data: {"error": {"code": 500}}\n\n' + DONE)
        return reply

    client = await served(await engine(fail_midway))
    assert not (await client.post(stream=True)).cut
    assert await client.metric("requests_total", outcome="failed") == 1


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


async def test_an_odd_listing_of_models_costs_nothing(served, engine):
    mock = await engine(models=["m", "half a pair \ud83d"])
    client = await served(mock)
    mock.pages["/v1/models"], last = 429, mock.probes + 10
    await until(lambda: mock.probes > last)
    assert [card["id"] for card in (await client.get("/v1/models")).json["data"]] == ["m"]
