"""What does not fit waits, what can never fit is refused, and overload has a clear answer."""

import asyncio

import httpx
import pytest

from tests.gateway.harness import CHAT, ids, until, words
from tests.gateway.mock_engine import Hold, answer


@pytest.mark.parametrize("page", [404, 500, "", "<html>\x00{", "vllm:kv_cache_usage_perc{ NaN\n"])
async def test_broken_engine_metrics_neither_stop_traffic_nor_remove_the_budget(served, engine, page):
    mock = await engine(kv_tokens=2016)
    mock.gauges = {"kv_cache_usage_perc": 0.0}
    client = await served(mock)
    await client.until_backend(mock, engine_kv_usage=0)
    mock.pages["/metrics"] = page

    async def is_stale():
        return await client.metric("engine_metrics_age_seconds") > 0.5

    await until(is_stale)
    assert await client.metric("engine_kv_usage_ratio") is None
    assert (await client.post()).status == 200
    assert await client.metric("kv_budget_tokens") == 2000


@pytest.mark.parametrize("prompt", [ids(20_000), words(20_000)], ids=["ids", "text"])
async def test_a_prompt_that_can_never_fit_is_refused_at_once_with_the_numbers(gateway, engine, prompt):
    mock = await engine(kv_tokens=8016)
    client = await gateway(mock)
    refused = await client.post(prompt=prompt)
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    assert all(part in refused.error["message"] for part in ("20000", "8000", "KV cache"))
    assert (await client.post()).status == 200
    assert len(mock.seen) == 1


@pytest.mark.parametrize("tokenizes", [True, False])
async def test_a_prompt_is_not_refused_because_its_estimate_is_too_long(served, engine, tokenizes):
    mock = await engine(kv_tokens=1016)
    mock.pages = {} if tokenizes else {"/tokenize": 404}
    # By its bytes this is thousands of tokens. To this engine it is 900.
    assert (await (await served(mock)).post(prompt="1,2.3;4:5! " * 900)).status == 200


async def test_overload_has_a_bounded_queue_a_clear_answer_and_an_order(gateway, engine):
    mock = await engine(hold := Hold())
    client = await gateway(mock, max_running=1, queue_size=6)
    requests = [client.spawn(user="first")]
    await until(lambda: mock.open)
    for waiting, priority in enumerate(["low", "normal", "low", "normal", "low", "normal"], 1):
        requests.append(client.spawn(headers={"x-kvgate-priority": priority}, user=priority))
        await client.until_queued(waiting)
    refused = await client.post(headers={"x-kvgate-priority": "low"})
    assert (refused.status, refused.error["code"]) == (429, "queue_full")
    assert 1 <= int(refused.headers["retry-after"]) <= 60
    requests.append(client.spawn(headers={"x-kvgate-priority": "high"}, user="high"))
    assert (await requests[5]).status == 429, "the last of the lowest priority is refused to make room"
    hold.released.set()
    await asyncio.gather(*requests)
    assert [seen.json["user"] for seen in mock.seen] == ["first", "high", *["normal"] * 3, "low", "low"]


async def test_a_large_request_is_not_starved_by_small_ones(served, engine):

    async def briefly(request, seen):
        await asyncio.sleep(0.02 + len(mock.seen) % 7 / 100)
        return await answer(request, seen)

    mock = await engine(briefly, kv_tokens=4016)
    client = await served(mock)

    async def small(user):
        for number in range(10_000):
            await client.post(prompt=ids(200, user * 10_000 + number))

    users = [asyncio.create_task(small(user)) for user in range(8)]
    await until(lambda: len(mock.seen) > 20)
    assert (await client.post(prompt=ids(3900))).status == 200
    assert not any(user.done() for user in users)
    for user in users:
        user.cancel()


async def test_tokens_and_sequences_are_both_capped(served, engine):
    mock = await engine(Hold(), kv_tokens=20_016, context=20_000)
    client = await served(mock, max_running=8)
    requests = [client.spawn(CHAT, messages=[{"role": "user", "content": "hi"}], max_tokens=None)]
    assert 100 < (await client.until_backend(mock, in_flight_requests=1))["in_flight_tokens"] < 2000
    requests += [client.spawn(prompt=ids(12_000, n)) for n in range(2)]
    await client.until_backend(mock, in_flight_requests=2, queued_requests=1)
    requests += [client.spawn(n=4) for _ in range(2)]
    backend = await client.until_backend(mock, in_flight_sequences=6, queued_requests=2)
    assert 12_000 < backend["in_flight_tokens"] <= 20_000
    for request in requests:
        request.cancel()


async def test_a_shared_prefix_is_charged_once(served, engine):
    mock = await engine(Hold(), kv_tokens=10_016)
    client = await served(mock)
    requests = [client.spawn(prompt=ids(8000) + ids(32, n)) for n in range(30)]
    assert (await client.until_backend(mock, in_flight_requests=30))["in_flight_tokens"] == 8000 + 30 * 48
    for request in requests:
        request.cancel()


async def test_what_would_miss_its_ttft_target_is_refused_and_a_priority_can_have_its_own(served, engine):
    mock = await engine(hold := Hold())
    client = await served(mock, max_running=1, ttft_target="200ms", ttft_target_by_priority={"low": 600})
    requests = [client.spawn()]
    await until(lambda: mock.open)
    requests.append(client.spawn(headers={"x-kvgate-priority": "low"}))
    late = await client.post()
    assert (late.status, late.error["code"], "retry-after" in late.headers) == (
        429,
        "ttft_target_missed",
        True,
    )
    hold.released.set()
    assert [reply.status for reply in await asyncio.gather(*requests)] == [200, 200]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize("admission", ["off", "predictive", "strict"])
async def test_a_burst_preempts_only_with_admission_off(served, sim, dialect, admission):
    url = sim(engine=dialect, kv_tokens=3072, max_model_len=2048, step_ms=0.5)
    client = await served(url, admission=admission)
    # SGLang keeps its own reserve for output, which shrinks while it runs without a retraction.
    warm = client.spawn(max_tokens=1500, stream=True)
    await asyncio.sleep(0.5)
    burst = []
    for n in range(24):
        burst.append(client.spawn(prompt=words(40, n), max_tokens=500, stream=n % 2 == 0))
        await asyncio.sleep(0.005)
    assert {reply.status for reply in await asyncio.gather(warm, *burst)} == {200}
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    preempted = sum(
        float(x.split()[-1]) for x in lines if x.startswith(("vllm:num_preem", "sglang:num_retr"))
    )
    assert (preempted > 0) == (admission == "off")


async def test_observing_forwards_everything_and_counts_what_would_have_been_held(served, engine):
    mock = await engine(Hold(), kv_tokens=1016)
    client = await served(mock, admission="observe")
    requests = []
    for number, size in enumerate([400, 400, 400, 5000], 1):
        requests.append(client.spawn(prompt=ids(size, number)))
        await client.until_backend(mock, in_flight_requests=number)
    assert (await client.metric("would_queue_total"), await client.metric("would_refuse_total")) == (1, 1)
    for request in requests:
        request.cancel()


@pytest.mark.parametrize(("others_waiting", "admitted"), [(0, 3), (50, 5)], ids=["bypass", "uncapped router"])
async def test_traffic_that_bypasses_the_gateway_shrinks_the_budget_but_not_to_nothing(
    served, engine, others_waiting, admitted
):
    mock = await engine(Hold(), kv_tokens=10_016)
    usage = 0.99 if others_waiting else 0.68

    async def keep_reporting():
        for tick in range(100_000):
            used = min(1, usage + mock.open * 0.0992)
            mock.gauges = {"kv_cache_usage_perc": used, "num_requests_running": 20 + mock.open}
            mock.gauges |= {"num_requests_waiting": others_waiting, "generation_tokens_total": tick}
            await asyncio.sleep(0.005)

    reporter, client = asyncio.create_task(keep_reporting()), await served(mock)
    await until(lambda: mock.probes > 15)
    requests = []
    for n in range(10):
        # One at a time: a report from before a whole burst arrived would understate the other traffic.
        requests.append(client.spawn(prompt=ids(976, n)))
        probes = mock.probes
        await until(lambda: mock.probes > probes + 3)  # noqa: B023
    await client.until_backend(mock, in_flight_requests=admitted, queued_requests=10 - admitted)
    last = mock.probes + 10
    await until(lambda: mock.probes > last)
    assert mock.open == admitted
    for task in (reporter, *requests):
        task.cancel()
