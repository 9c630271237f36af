"""Each request goes where its prefix is, unless that would make a hot spot."""

import asyncio
from collections import Counter

import pytest

from tests.gateway.harness import CHAT, ids, until, words
from tests.gateway.mock_engine import Hold, answer


def turns(chat, count, system):
    messages = [{"role": "system", "content": system}]
    for turn in range(count):
        text, call = (
            words(60, chat * 100 + turn),
            {"id": "c", "function": {"name": "f", "arguments": f"[{chat}]"}},
        )
        if turn:
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "c", "content": "done"})
        messages.append({"role": "user", "content": [{"type": "text", "text": text}]})
    return messages


async def test_a_common_system_prompt_makes_no_hot_spot_and_chats_stay_put(served, engine):
    hold, system = Hold(), words(4000)
    mocks = [await engine(hold) for _ in range(4)]
    client, placed = await served(*mocks), []
    for count in (1, 2):
        chats = []
        # In fours, since a whole burst stalls the mocks' loop, and that would be learned as slow prefill.
        for first in range(0, 200, 4):
            for n in range(first, first + 4):
                chats.append(client.spawn(CHAT, messages=turns(n, count, system), stream=True))
            await until(lambda: sum(mock.open for mock in mocks) == len(chats))  # noqa: B023
        hold.released.set()
        placed.append([reply.backend for reply in await asyncio.gather(*chats)])
        hold.released.clear()
    assert max(Counter(placed[0]).values()) <= 75
    # By chance it would be 50. A few move, since their own part of the prompt is only 60 words.
    assert sum(first == second for first, second in zip(*placed, strict=True)) >= 150


async def test_new_prompts_go_to_the_idle_replica_however_much_it_remembers(served, engine):
    busy, idle = await engine(Hold()), await engine()
    client = await served(busy, idle, admin_key="k")
    admin = {"authorization": "Bearer k"}
    await client.send("POST", f"/admin/backends/drain?url={idle.url}", headers=admin)
    huge = [client.spawn(prompt=ids(20_000, n), stream=True) for n in range(3)]
    await until(lambda: busy.open == 3)
    await client.send("POST", f"/admin/backends?url={idle.url}", headers=admin)
    assert {(await client.post(prompt=ids(2000, 10 + n))).backend for n in range(50)} == {idle.url}
    for request in huge:
        request.cancel()


async def test_later_turns_return_to_their_replica(served, sim):
    client, system, homes, returned = await served(*(sim() for _ in range(4))), words(300), {}, 0
    for count in range(1, 6):
        for chat in range(50):
            reply = await client.post(CHAT, messages=turns(chat, count, system), max_tokens=2)
            returned += count > 1 and homes[chat] == reply.backend
            homes[chat] = reply.backend
    assert returned >= 190
    assert reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 500


def pictured(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": words(1000)}]
    return [{"role": "user", "content": parts}]


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        ({"temperature": 1}, True),
        ({"model": "adapter"}, False),
        ({"cache_salt": "salt"}, False),
        ({"messages": pictured("https://example.com/b.png")}, False),
    ],
    ids=["sampling", "adapter", "salt", "image"],
)
async def test_a_prefix_matches_only_if_all_that_the_engine_caches_by_is_the_same(
    served, engine, change, matches
):
    client, fields = await served(await engine(models=["m", "adapter"])), {"messages": pictured("a.png")}
    await client.post(CHAT, **fields)
    await client.post(CHAT, **fields | change)
    assert (await client.total("matched_tokens") > 0) == matches


@pytest.mark.parametrize("seen_down", [True, False])
async def test_a_restarted_replica_is_taken_to_have_an_empty_cache(served, engine, seen_down):
    """The core's tests cover a cache that is emptied with no sign of a restart."""
    mock = await engine()
    client = await served(mock)
    await client.post(prompt=ids(1000))
    await client.until_backend(mock, cached_tokens=1000)
    if seen_down:
        await mock.stop()
        await client.until_backend(mock, healthy=False)
        await mock.start()
    else:
        mock.started += 60
    mock.kv_tokens = 5000
    await client.until_backend(mock, healthy=True, cached_tokens=0, kv_capacity_tokens=5000)
    await client.post(prompt=ids(1000))
    assert await client.total("matched_tokens") == 0


@pytest.mark.parametrize("replicas", [2, 32])
async def test_the_prefix_index_remembers_no_more_than_the_backends_can_cache(
    served, engine, monkeypatch, replicas
):
    """The core's tests count the index's nodes."""
    monkeypatch.setattr("kvgate._control.replica.POLL_INTERVAL_SECONDS", 1)
    mocks = [await engine(kv_tokens=4016) for _ in range(replicas)]
    client = await served(*mocks)
    for batch in range(40):
        prompts = [ids(500, batch % 7) * (n % 2) + ids(2000, batch * 100 + n) for n in range(replicas)]
        await asyncio.gather(*(client.post(prompt=prompt) for prompt in prompts))
    backends = (await client.state())["backends"]
    assert sum(backend["prompt_tokens"] for backend in backends) >= 20 * 4000 * replicas
    assert 2000 < max(backend["cached_tokens"] for backend in backends) <= 4000


@pytest.mark.parametrize("header", ["x-session-id", "x-smg-routing-key"])
async def test_a_session_stays_on_its_replica_and_moves_once_when_that_stops(gateway, engine, header):
    mocks = {mock.url: mock for mock in [await engine() for _ in range(3)]}
    client = await gateway(*mocks)

    async def homes():
        return {(await client.post(headers={header: "s"}, prompt=words(50, n))).backend for n in range(10)}

    (first,) = await homes()
    await mocks[first].stop()
    (second,) = await homes()
    await mocks[first].start()
    await client.until_backend(mocks[first], healthy=True)
    assert await homes() == {second} != {first}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_found_by_this_gateway_and_by_the_next(served, sim, stream):
    urls = [sim() for _ in range(3)]
    client = await served(*urls)
    for _ in range(3):
        first = await client.post("/v1/responses", input="hi", max_output_tokens=4, store=True, stream=stream)
        name = "resp_" + first.body.decode().partition('"resp_')[2].partition('"')[0]
        for asking in (client, await served(*urls)):
            assert (await asking.get(f"/v1/responses/{name}")).backend == first.backend
            later = await asking.post(
                "/v1/responses", input="more", max_output_tokens=4, previous_response_id=name
            )
            assert (later.status, later.backend) == (200, first.backend)
    assert (await client.get("/v1/responses/resp_unknown")).status == 404


async def test_each_model_goes_to_its_own_replicas_and_new_adapters_are_found(served, engine):
    one, other = await engine(models=["one"]), await engine(models=["other"])
    client = await served(one, other)
    assert [(await client.post(model=name)).backend for name in ("other", "one")] == [other.url, one.url]
    other.models.append("adapter")
    await client.until_backend(other, models=["other", "adapter"])
    assert (await client.post(model="adapter")).backend == other.url
    assert [card["id"] for card in (await client.get("/v1/models")).json["data"]] == [
        "one",
        "other",
        "adapter",
    ]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_each_data_parallel_rank_is_a_backend_with_its_own_cache(served, sim, dialect):
    url = sim(engine=dialect, ranks=2)
    client = await served(url)
    firsts = [await client.post(prompt=words(500, n), max_tokens=1) for n in range(4)]
    assert {reply.backend for reply in firsts} == {f"{url}#0", f"{url}#1"}
    for n in reversed(range(4)):
        again = await client.post(prompt=words(500, n), max_tokens=1)
        assert again.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 400


async def test_round_robin_ignores_the_prefix(served, engine):
    mocks = [await engine(answer) for _ in range(3)]
    client = await served(*mocks, policy="round_robin")
    assert [(await client.post(prompt=words(500))).backend for _ in range(6)] == [
        mock.url for mock in mocks
    ] * 2
