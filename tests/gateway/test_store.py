"""The store's script and the loop that calls it, against a store that fails or loses its data."""

import asyncio
import contextlib
import json
from importlib.resources import files

import pytest
from redis import Redis

from tests.gateway.harness import until, until_metric
from tests.gateway.state_store import StoreServer, needs_store

pytestmark = needs_store

KEYS = ["leases", "uses", "deadlines", "log"]
LEASE_MS = 3000


@pytest.fixture
def redis(stack):
    return stack.enter_context(Redis(port=StoreServer(stack).start().port))


def exchange(redis, name, wish=0, events=(), cursor="0-0"):
    """Gateway `name` asks for `wish` tokens of backend 7, whose budget is 1,000."""
    script = redis.register_script((files("kvgate._control") / "store.lua").read_text())
    cursor, answer = script(
        KEYS, [name, json.dumps({"7": [0, wish, 1000]}), "{}", json.dumps(events), cursor, LEASE_MS]
    )
    return json.loads(answer) | {"cursor": cursor}


def test_leases_add_up_to_no_more_than_the_budget(redis):
    assert [exchange(redis, name, 600)["grants"]["7"] for name in "abc"] == [600, 400, 0]


def test_a_gateway_is_told_when_the_store_has_forgotten_it(redis):
    assert [exchange(redis, "a")["is_new"] for _ in range(2)] == [True, False]
    redis.flushall()
    assert exchange(redis, "a")["is_new"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["DEL", "deadlines"], id="evicted"),
        pytest.param(["ZINCRBY", "deadlines", 3_600_000, "dead"], id="clock-set-back"),
    ],
)
def test_no_lease_outlasts_its_lifetime(redis, command):
    exchange(redis, "dead", 1000)
    redis.execute_command(*command)
    now = exchange(redis, "alive")["time"]
    assert redis.zscore("deadlines", "dead") == now + LEASE_MS


def test_events_are_read_from_a_new_store_whose_clock_is_behind(redis):
    exchange(redis, "a", events=["news"])
    answer = exchange(redis, "b", cursor=f"{10**15}-0")
    assert answer["events"] == [["a", ["news"]]]
    assert exchange(redis, "b", cursor=answer["cursor"])["events"] == []


def test_a_gateway_that_is_far_behind_gets_only_the_latest_events_in_order(redis):
    for number in range(100):
        redis.xadd("log", {"a": json.dumps([number, "x" * 300_000])})
    answer = exchange(redis, "b")
    assert [events[0] for _, events in answer["events"]] == list(range(86, 100))
    assert exchange(redis, "b", cursor=answer["cursor"])["events"] == []


async def test_a_gateway_follows_the_address_of_a_store_that_fails_over(served, engine, stack):
    old = primary = StoreServer(stack).start()

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65_536):
                writer.write(data)

    async def forward(reader, writer):
        store_reader, store_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(copy(reader, store_writer), copy(store_reader, writer))

    address = await asyncio.start_server(forward, "127.0.0.1", 0)
    stack.callback(address.close)
    await served(await engine(), state_url=f"127.0.0.1:{address.sockets[0].getsockname()[1]}")
    primary = StoreServer(stack).start()
    with Redis(port=old.port) as demoted, Redis(port=primary.port) as promoted:
        demoted.replicaof("127.0.0.1", primary.port)
        await until(lambda: promoted.exists("kvgate:v1:{default}:leases"))


async def test_a_store_that_is_out_of_memory_is_an_outage_and_each_new_cause_is_logged(
    served, engine, stack, caplog
):
    state = StoreServer(stack)
    client = await served(await engine(), state_url=state.url)
    state.start("--maxmemory", "1")
    await until(lambda: "maxmemory" in caplog.text)
    assert ((await client.post()).status, await client.metric("state_store_up")) == (200, 0)
    with Redis(port=state.port) as redis:
        redis.config_set("maxmemory", 0)
    await until_metric([client], "state_store_up", lambda up: up == 1)


async def test_a_password_that_the_store_quotes_back_is_not_logged(served, engine, stack, caplog):
    state = StoreServer(stack).start("--rename-command", "HELLO", "", "--rename-command", "AUTH", "")
    await served(await engine(), state_url=f"redis://:hush@127.0.0.1:{state.port}")
    assert ("unknown command" in caplog.text, "hush" in caplog.text) == (True, False)


async def test_an_unforeseen_error_is_logged(served, engine, stack, caplog):
    await served(await engine(), state_url=f"{StoreServer(stack).start().url}?decode_responses=true")
    assert "out of reach" in caplog.text
