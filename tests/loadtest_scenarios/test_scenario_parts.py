"""How the scenarios find a model, read a stream and sum up."""

import pytest
from scenario_tools import DONE, ERROR, FINISH, OPENING, TOKEN, event, scripted

from loadtest.harness.replies import BadReply, read_stream
from loadtest.scenario.endpoint import EndpointError, base_url, discover
from loadtest.scenario.tally import Timings


def read(*events):
    return read_stream(b"".join(events).splitlines(keepends=True))


@pytest.mark.parametrize(
    ("events", "text", "tokens"),
    [
        pytest.param([OPENING, TOKEN, event({"content": "!"}, "stop"), DONE], " word!", 2, id="vllm"),
        pytest.param([OPENING, TOKEN, TOKEN, FINISH, DONE], " word word", 2, id="sglang"),
        pytest.param([event({"reasoning": "hm"}), TOKEN, FINISH, DONE], " word", 2, id="reasoning"),
        pytest.param([OPENING, event({}, "stop"), DONE], "", 1, id="stops-at-once"),
        pytest.param(
            [b": ping\n\n", TOKEN, FINISH, b'data:{"choices":[]}\r\n', DONE], " word", 1, id="extras"
        ),
    ],
)
def test_only_events_with_a_token_are_timed(events, text, tokens):
    stream = read(*events)
    assert (stream.text, len(stream.arrivals)) == (text, tokens)


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        pytest.param([], "cut", id="empty"),
        pytest.param([TOKEN, FINISH], "cut", id="no-done"),
        pytest.param([TOKEN, DONE], "cut", id="no-finish-reason"),
        pytest.param([TOKEN, TOKEN[:20]], "not a JSON object", id="half-an-event"),
        pytest.param([TOKEN, FINISH, ERROR, DONE], "engine died", id="error-event"),
        pytest.param([b'data: {"object": "error", "message": "full"}\n\n', DONE], "full", id="flat-error"),
        pytest.param([TOKEN, event({}, "abort"), DONE], "abort", id="aborted"),
    ],
)
def test_an_incomplete_stream_is_refused(events, problem):
    with pytest.raises(BadReply, match=problem):
        read(*events)


def test_percentiles_are_by_nearest_rank():
    timings = Timings()
    for seconds in [1] * 50 + [2] * 40 + [3] * 9 + [93]:
        timings.add(seconds)
    assert timings.summary() == {"count": 100, "mean": 2.5, "p50": 1, "p90": 2, "p99": 3, "max": 93}


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_an_address_may_end_as_openai_clients_want(ending):
    assert base_url(f"http://127.0.0.1:8080/llm{ending}") == "http://127.0.0.1:8080/llm"


@pytest.mark.parametrize("address", [None, "127.0.0.1:8080", "http://", "http://127.0.0.1:port"])
def test_a_bad_address_gets_an_example(address):
    with pytest.raises(EndpointError, match=r"http://127\.0\.0\.1:8080"):
        base_url(address)


@pytest.mark.parametrize(
    ("asked", "context"),
    [
        pytest.param({}, 8192, id="long-context-is-capped"),
        pytest.param({"context": 32768}, 32768, id="asked-for"),
        pytest.param({"model": "second"}, 2048, id="card-does-not-say"),
    ],
)
def test_prompts_are_sized_from_the_card(asked, context):
    with scripted() as (url, _):
        assert discover(url, **asked).context == context


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"key": "wrong"}, "401: the API key"),
        ({"model": "third"}, "It serves: first, second"),
        ({"context": 200_000}, "at most 131,072"),
        ({"context": 100}, "512 tokens or more"),
    ],
)
def test_a_key_model_or_context_that_the_server_cannot_serve_is_refused_before_the_run(asked, message):
    with scripted(key="secret") as (url, _), pytest.raises(EndpointError, match=message):
        discover(url, **{"key": "secret"} | asked)
