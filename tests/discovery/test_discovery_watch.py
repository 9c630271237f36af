"""The list and the watch, against a mock API server."""

import asyncio
import json

import pytest
from kvgate._discovery import Found
from kvgate._discovery.k8s import api_server, watch

from tests.discovery.mock_apiserver import endpoint, endpoint_slice
from tests.gateway.harness import until

A, B = Found("http://10.0.0.1:8000"), Found("http://10.0.0.2:8000")


def add_b(api, notify=True):
    api.put(endpoint_slice("b", endpoint("10.0.0.2")), notify)


@pytest.fixture
async def published(api, followed):
    api.put(endpoint_slice("a", endpoint("10.0.0.1")))
    published = followed()
    await until(lambda: api.watched and published == [[A]])
    return published


async def test_changes_come_by_watch_and_only_changes_are_published(api, published):
    api.put(api.slices["a"])
    add_b(api)
    await until(lambda: published == [[A], [A, B]])
    api.put(endpoint_slice("a", endpoint("10.0.0.1", terminating=True)))
    await until(lambda: published[-1] == [Found(A.url, draining=True), B])
    api.delete("a")
    await until(lambda: published[-1] == [B])
    assert len(api.asked) == 2


async def test_an_ended_watch_resumes_from_its_bookmark(api, published):
    api.send_event("BOOKMARK", {})
    api.send(None)
    await until(lambda: len(api.asked) == 3)
    assert [query.get("resourceVersion") for query in api.asked] == [None, "2", "3"]
    assert api.asked[-1]["allowWatchBookmarks"] == "true"
    assert published == [[A]]


@pytest.mark.parametrize("as_event", [True, False], ids=["event", "status"])
async def test_a_version_that_is_gone_means_a_new_list_and_no_outage(api, published, as_event):
    api.slices.clear()
    add_b(api, notify=False)
    if as_event:
        api.send_event("ERROR", {"code": 410})
    else:
        api.answer, api.answers_lists_normally = (410, "{}"), True
        api.send(None)
    await until(lambda: published == [[A], [B]])


async def test_a_silent_watch_is_given_up(api, followed, monkeypatch):
    monkeypatch.setattr(api_server, "WATCH_SECONDS", 0)
    monkeypatch.setattr(api_server, "ANSWER_SECONDS", 0.3)
    published = followed()
    await until(lambda: api.watched)
    add_b(api, notify=False)
    await until(lambda: [B] in published)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((403, json.dumps({"message": "no"})), "403 no. Allow list and watch of endpointslices"),
        ((502, "<html>"), "answered 502"),
        ((200, "<html>\n"), "not understood"),
        ((200, "[]\n"), "not understood"),
        ((200, "x" * 5000), "over 4096 bytes"),
    ],
    ids=["forbidden", "proxy", "not-json", "wrong-shape", "too-large"],
)
async def test_an_outage_is_logged_once_and_ends_with_the_next_list(
    api, published, caplog, monkeypatch, answer, cause
):
    monkeypatch.setattr(api_server, "MAX_MESSAGE_BYTES", 4096)
    api.answer = answer
    api.send(None)
    await until(lambda: api.times_listed >= 4)
    assert published == [[A], None]
    # Once for the watch, and once more if the failure of the list is worded differently.
    assert caplog.text.count(cause) in (1, 2)
    api.answer = None
    await until(lambda: published == [[A], None, [A]])


@pytest.mark.parametrize("answer", [(500, ""), (410, ""), (200, "")], ids=["fails", "gone", "ends-at-once"])
async def test_a_watch_that_keeps_failing_is_retried_ever_more_slowly(api, followed, monkeypatch, answer):
    monkeypatch.setattr(watch, "MIN_RETRY_SECONDS", 0.04)
    monkeypatch.setattr(watch, "MAX_RETRY_SECONDS", 60)
    api.answer, api.answers_lists_normally = answer, True
    began = asyncio.get_running_loop().time()
    followed()
    await until(lambda: len(api.asked) - api.times_listed >= 5)
    assert asyncio.get_running_loop().time() - began > 0.02 * (1 + 2 + 4 + 8)


async def test_a_slow_consumer_gets_the_last_list_and_then_the_outage(api, followed):
    done = asyncio.Event()
    published = followed(then=done.wait)
    await until(lambda: api.watched and published)
    api.put(endpoint_slice("a", endpoint("10.0.0.1")))
    add_b(api)
    api.answer = (500, "")
    api.send(None)
    await until(lambda: api.times_listed >= 2)
    done.set()
    await until(lambda: published == [[], [A, B], None])


async def test_a_list_that_cannot_be_applied_does_not_end_discovery(api, followed):
    async def fail():
        raise ValueError

    published = followed(then=fail)
    await until(lambda: api.watched and published)
    add_b(api)
    await until(lambda: published == [[], [B]])
