"""Every wait names its cause: on the reply, in a refusal, in the log, in the metrics and in `status`."""

import asyncio
import json

import pytest
from aiohttp import web
from kvgate._cli import main

from tests.gateway.harness import COMPLETIONS, body_of, ids, until
from tests.gateway.mock_engine import Hold, status
from tests.gateway.public_surface import assert_exactly_pinned

HEADER = "x-kvgate-waited-for"
#: For each cause, settings under which one request of `PROMPT_TOKENS` runs at a time.
ONE_AT_A_TIME = {"memory": {"kv_tokens": 300}, "sequences": {"max_running": 1}}
PROMPT_TOKENS = 200


def spawn(client, seed):
    return client.spawn(prompt=ids(PROMPT_TOKENS, seed), stream=True)


async def start_busy(start_gateway, engine, **settings):
    """Gives a client, its engine's `Hold`, and the reply to a request that has had its first token."""
    client = await start_gateway(await engine(hold := Hold()), **settings)
    body = body_of(prompt=ids(PROMPT_TOKENS), stream=True)
    running = await client.session.post(client.url + COMPLETIONS, data=body)
    await running.content.readany()
    return client, hold, running


async def by_cause(client, metric):
    return {s.labels["cause"]: s.value for s in await client.samples() if s.name == f"kvgate_{metric}"}


def above_zero(values):
    return {name: value for name, value in values.items() if value}


async def test_every_cause_is_reported_as_zero_before_the_first_request(served, engine):
    client = await served(await engine())
    listed = (await client.state())["queued_by_cause"]
    assert_exactly_pinned("wait-cause", listed)
    zeros = dict.fromkeys(listed, 0)
    assert listed == zeros
    assert await by_cause(client, "waiting_requests") == zeros
    assert await by_cause(client, "wait_seconds_total") == zeros


@pytest.mark.parametrize("cause", ONE_AT_A_TIME)
async def test_a_wait_is_named_while_it_lasts_and_on_its_reply(gateway, engine, capsys, cause):
    client, hold, running = await start_busy(gateway, engine, **ONE_AT_A_TIME[cause])
    waiting = [spawn(client, seed) for seed in (1, 2)]
    await client.until_queued(2)
    assert above_zero((await client.state())["queued_by_cause"]) == {cause: 2}
    assert above_zero(await by_cause(client, "waiting_requests")) == {cause: 2}
    assert await asyncio.to_thread(main, ["status", client.url]) == 0
    assert f"Requests waiting for: {cause} 2\n" in capsys.readouterr().out

    hold.released.set()
    assert HEADER not in running.headers
    for reply in await asyncio.gather(*waiting):
        assert (reply.status, reply.headers[HEADER].split(", ")[0]) == (200, cause)
    assert above_zero(await by_cause(client, "waiting_requests")) == {}
    seconds = await by_cause(client, "wait_seconds_total")
    assert max(seconds, key=seconds.get) == cause


@pytest.mark.parametrize(("cause", "words"), [("memory", "KV cache"), ("sequences", "running sequences")])
@pytest.mark.parametrize(
    ("code", "limit"),
    [("queue_timeout", {"queue_timeout": 0.1}), ("ttft_target_missed", {"ttft_target": 0.5})],
    ids=["timeout", "target"],
)
async def test_a_refusal_says_what_the_request_waited_for(served, engine, cause, words, code, limit):
    client, _, running = await start_busy(served, engine, **ONE_AT_A_TIME[cause], **limit)
    refused = await spawn(client, seed=1)
    assert (refused.status, refused.error["code"], refused.headers[HEADER]) == (429, code, cause)
    assert words in refused.error["message"].partition("mostly waited for")[2]
    running.close()


async def test_a_full_queue_names_a_cause_only_to_a_request_that_has_waited(served, engine):
    client, hold, running = await start_busy(served, engine, max_running=1, queue_size=1)
    displaced = client.spawn()
    await client.until_queued(1)
    at_once = await client.post()
    assert (at_once.error["code"], HEADER in at_once.headers) == ("queue_full", False)
    assert "waited for" not in at_once.error["message"]

    urgent = client.spawn(headers={"x-kvgate-priority": "high"})
    refused = await displaced
    assert (refused.error["code"], refused.headers[HEADER]) == ("queue_full", "sequences")
    assert "(cause: sequences)" in refused.error["message"]
    hold.released.set()
    await urgent
    running.close()


async def test_a_backends_own_header_is_not_taken_for_a_wait_in_this_gateway(served, engine):
    async def name_a_wait(request, seen):
        return web.json_response({}, headers={HEADER: "memory"})

    reply = await (await served(await engine(name_a_wait))).post()
    assert (reply.status, HEADER in reply.headers) == (200, False)


async def next_log_line(process):
    line = json.loads(await process.stdout.readline())
    # The scheduler and the call each read the clock for themselves, moments apart.
    assert sum(line["waited_for"].values()) == pytest.approx(line["queue_seconds"], abs=0.1)
    return line


async def test_the_log_has_the_wait_of_a_client_that_left_and_of_one_that_was_refused(serve, engine):
    mock = await engine(hold := Hold())
    flags = ["--access-log", "--max-running=1", "--queue-timeout=2"]
    process, client, _ = await serve("--backend", mock.url, *flags)
    running = client.spawn()
    await until(lambda: mock.open)
    _, leaving = await client.dial()
    refused = client.spawn()
    await client.until_queued(2)
    leaving.close()
    for result in ("cancelled", "refused"):
        line = await next_log_line(process)
        assert (line["result"], list(line["waited_for"])) == (result, ["sequences"])

    hold.released.set()
    await asyncio.gather(running, refused)
    assert (await next_log_line(process))["waited_for"] == {}


async def test_the_log_adds_up_the_waits_before_each_attempt(serve, engine):
    first_hold, second_hold = Hold(), Hold()
    first, second = await engine(first_hold), await engine(second_hold)
    flags = ["--access-log", "--max-running=1"]
    process, client, _ = await serve("--backend", first.url, "--backend", second.url, *flags)
    requests = [client.spawn(), client.spawn()]
    await until(lambda: first.open and second.open)
    requests.append(client.spawn(headers={"x-request-id": "retried"}))
    first.behaviour = status(503)
    for hold in (first_hold, second_hold):
        await client.until_queued(1)
        # Each wait has to be longer than the tolerance of the check on their sum.
        await asyncio.sleep(0.3)
        hold.released.set()
        await until(lambda: len(first.seen) == 2)
    lines = {line["request_id"]: line for line in [await next_log_line(process) for _ in requests]}
    assert (lines["retried"]["attempts"], lines["retried"]["status"]) == (2, 200)
    assert sum(lines["retried"]["waited_for"].values()) > 0.5
    await asyncio.gather(*requests)


async def test_status_works_on_a_gateway_whose_release_names_no_causes(served, engine, capsys):
    client, _, running = await start_busy(served, engine, max_running=1)
    listing = await client.state() | {"queued_requests": 3}
    del listing["queued_by_cause"]
    older_gateway = await engine()
    older_gateway.pages["/admin/backends"] = json.dumps(listing)
    assert await asyncio.to_thread(main, ["status", older_gateway.url]) == 0
    out = capsys.readouterr().out
    assert ("3 queued in all" in out, "waiting for" in out) == (True, False)
    running.close()
