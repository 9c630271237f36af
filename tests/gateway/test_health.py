"""A broken replica is taken out of service, and a busy one is not."""

import asyncio

import pytest

from tests.gateway.harness import until, words
from tests.gateway.mock_engine import DONE, EVENT, Hold, answer, hang_up, open_stream, status, trickle


async def test_a_clients_errors_neither_eject_a_replica_nor_reset_its_failures(served, engine):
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


async def test_an_ejected_replica_is_tried_with_one_request_and_then_starts_slowly(served, engine):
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


@pytest.mark.parametrize(
    ("other_model", "is_ejected"), [("m", True), ("other", False)], ids=["one-of-two", "the-last"]
)
async def test_a_failing_replica_is_ejected_unless_it_is_the_last_of_its_model(
    served, engine, other_model, is_ejected
):
    """A broken connection counts against a replica at once. A 500 would only if another replica succeeded."""
    failing = await engine(hang_up)
    client = await served(failing, await engine(models=[other_model]), policy="round_robin")
    for _ in range(20):
        await client.post()
    assert await client.metric("requests_total", backend=failing.url, outcome="failed") >= 5
    assert (await client.backend(failing))["ejected"] == is_ejected
    failing.behaviour = answer
    assert (await client.post()).status == 200


@pytest.mark.parametrize("code", [429, 503])
async def test_a_full_replica_serves_again_as_soon_as_it_can(served, engine, code):
    mocks = [await engine(status(code)) for _ in range(2)]
    client = await served(*mocks, policy="round_robin")
    assert {(await client.post()).status for _ in range(8)} == {code}
    assert await client.metric("backend_healthy") == 2
    for mock in mocks:
        mock.behaviour = answer
    assert (await client.post()).status == 200


async def test_probes_that_time_out_count_only_when_nothing_is_generated(served, engine, monkeypatch):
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


async def test_a_malformed_card_is_skipped_and_a_refused_listing_keeps_the_known_models(served, engine):
    mock = await engine(models=["m", "half a pair \ud83d"])
    client = await served(mock)
    mock.pages["/v1/models"], last = 429, mock.probes + 10
    await until(lambda: mock.probes > last)
    assert [card["id"] for card in (await client.get("/v1/models")).json["data"]] == ["m"]
