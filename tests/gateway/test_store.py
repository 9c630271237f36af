"""The script and its carrier, against a store that is in a bad way."""

import json
from importlib.resources import files

import pytest
from redis import Redis

from tests.gateway import test_sharing
from tests.gateway.test_sharing import Store

pytestmark = test_sharing.pytestmark

KEYS = ["leases", "uses", "deadlines", "log"]
LEASE_MS = 3000


@pytest.fixture
def redis(stack):
    return stack.enter_context(Redis(port=Store(stack).start().port))


def exchange(redis, name, wish=0, events=(), cursor="0-0"):
    script = redis.register_script((files("kvgate") / "_store.lua").read_text())
    cursor, answer = script(
        KEYS, [name, json.dumps({"7": [0, wish, 1000]}), "{}", json.dumps(events), cursor]
    )
    return json.loads(answer) | {"cursor": cursor}


def test_leases_add_up_to_no_more_than_the_budget(redis):
    assert [exchange(redis, name, 600)["grants"]["7"] for name in "abc"] == [600, 400, 0]
