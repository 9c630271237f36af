"""The commands, as a user runs them."""

import asyncio
import json
import signal
import subprocess

import pytest
from kvgate._cli import main

from loadtest.harness.processes import KVGATE
from tests.gateway.harness import ids, until
from tests.gateway.mock_engine import DONE, Hold


async def test_on_sigterm_readiness_fails_liveness_holds_and_streams_finish(serve, engine):
    """Row 36."""
    mock = await engine(hold := Hold())
    process, client, _ = await serve("--backend", mock.url, "--max-running", "1")
    requests = [client.spawn(stream=True) for _ in range(2)]
    await client.until_queued(1)
    process.send_signal(signal.SIGTERM)

    async def is_unready():
        return (await client.get("/ready")).status == 503

    await until(is_unready)
    assert (await client.get("/health")).status == 200
    requests.append(client.spawn(stream=True))
    await client.until_queued(2)
    hold.released.set()
    assert all(reply.body.endswith(DONE) and not reply.cut for reply in await asyncio.gather(*requests))
    assert await process.wait() == 0


async def test_a_stream_that_outlasts_the_shutdown_is_cut(serve, engine):
    mock = await engine(Hold())
    process, client, _ = await serve("--backend", mock.url, "--shutdown-timeout", "300ms")
    stream = client.spawn(stream=True)
    await until(lambda: mock.open)
    process.terminate()
    assert (await stream).cut


async def test_sighup_reloads(serve, engine, tmp_path):
    mock = await engine()
    (path := tmp_path / "c.yaml").write_text(f"backends: {mock.url}")
    process, client, _ = await serve("--config", path)
    path.write_text(f"backends: {mock.url}\nkv_tokens: 777")
    process.send_signal(signal.SIGHUP)
    await client.until_backend(mock, kv_budget_tokens=777)


async def test_the_access_log_says_why_and_holds_no_prompt_or_key(serve, engine):
    mocks = [await engine() for _ in range(2)]
    flags = ["--access-log", "--api-key", "hush", "--policy", "cache_aware"]
    process, client, log = await serve("--worker-urls", *(mock.url for mock in mocks), *flags)
    assert "use --backend-api-key" in log
    headers = {"x-api-key": "hush", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    replies = [
        await client.post("/v1/completions?q=hush", headers, prompt="hush " * 200, stream=True) for _ in mocks
    ]
    await client.post()
    text = b"".join([await process.stdout.readline() for _ in range(3)])
    first, second, refused = map(json.loads, text.splitlines())
    assert (first["reason"], second["reason"], refused["error"]) == ("load", "prefix", "invalid_api_key")
    assert (second["backend"], second["request_id"]) == (
        replies[1].backend,
        replies[1].headers["x-request-id"],
    )
    assert (second["result"], second["trace_id"], second["matched_tokens"] > 100) == (
        "completed",
        "a" * 32,
        True,
    )
    assert b"hush" not in text


async def test_status_shows_each_replica(served, engine, capsys):
    busy, unknown, down = (
        await engine(Hold(), kv_tokens=10_016),
        await engine(models=["other"]),
        await engine(),
    )
    unknown.pages["/metrics"] = 404
    await down.stop()
    client = await served(busy, unknown, down)
    requests = [client.spawn(prompt=ids(5984, n)) for n in range(2)]
    await client.until_queued(1)
    assert await asyncio.to_thread(main, ["status", client.url]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[2].split()[1:] == ["up", "10,016", "60%", "-", "1", "1", "~0%"]
    assert "capacity is unknown" in out
    assert "Connection refused" in out
    for request in requests:
        request.cancel()


def test_the_demo_shows_more_cache_hits_than_round_robin(monkeypatch, capsys):
    monkeypatch.setattr("kvgate._cli.demo._REPLAY", {"workload": "documents", "rate": 30, "duration": 3})
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    theirs, ours = (
        int(line.split()[-2].rstrip("%")) for line in out.splitlines() if line.startswith(("round", "kvgate"))
    )
    assert ours > theirs
    assert "Simulated" in out


def replay(capsys, *flags):
    assert main(["replay", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_replay_is_the_same_for_the_same_seed(capsys):
    runs = [replay(capsys, "--workload", "agents", "--duration", "5", "--seed", seed) for seed in "112"]
    assert runs[0] == runs[1] != runs[2]


def test_a_flood_leaves_a_light_tenant_on_time(capsys):
    tenants = replay(capsys, "--workload", "tenants")["by_tenant"]
    assert tenants["light"]["on_time"] >= 0.95 > tenants["flood"]["on_time"]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "flags",
    ["pools --rate 40", "agents --rate 90", "pools --rate 40 --no-stream", "reasoning --duration 300"],
)
def test_strict_admission_causes_no_preemption(capsys, dialect, flags):
    overall = replay(capsys, "--admission", "strict", "--engine", dialect, "--workload", *flags.split())[
        "overall"
    ]
    assert (overall["preemptions"], overall["completed"]) == (0, overall["sent"])


@pytest.mark.parametrize(
    ("flags", "least"),
    [
        ("pools --rate 23.8", 0.9),
        ("pools --rate 36.1 --ttft-target 1", 0.8),
        ("documents --rate 156 --ttft-target 1", 0.85),
        ("agents --rate 90 --ttft-target 1", 0.62),
    ],
)
def test_most_requests_stay_on_time_under_overload(capsys, flags, least):
    assert replay(capsys, "--workload", *flags.split())["overall"]["on_time"] >= least


async def test_a_replay_over_http_goes_through_any_gateway(served, sim, capsys):
    client = await served(url := sim())
    flags = [
        "--url",
        client.url,
        "--replica-urls",
        url,
        "--workload",
        "agents",
        "--duration",
        "1",
        "--rate",
        "20",
    ]
    overall = (await asyncio.to_thread(replay, capsys, *flags))["overall"]
    assert overall["completed"] == overall["sent"] > 0
    assert overall["hit_rate"] > 0.5


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve", "--backend URL"),
        ("serve --backend a --policy fastest", "'round_robin'"),
        ("serve --backend a --pd-disaggregation --prefill b", "prefill-only"),
        ("serve --backend a --config none.yaml", "cannot read none.yaml"),
        ("serve --backend a --tls-cert none.pem --tls-key none.pem", "none.pem"),
        ("sim --kv-tokens 1", "kv_tokens must be"),
        ("replay --trace {trace}", "line 2"),
        ("replay --rate -1", "rate must be between"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(tmp_path, command, cause):
    line = '{"timestamp": 0, "input_length": 5, "output_length": 5, "hash_ids": [1]}\n'
    (trace := tmp_path / "t.jsonl").write_text(line + "{oops\n")
    result = subprocess.run([*KVGATE, *command.format(trace=trace).split()], capture_output=True, text=True)
    assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (2, True, False)
