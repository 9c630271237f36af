"""`kvgate replay`, and through it the scheduler's results on whole workloads."""

import asyncio
import json
from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kvgate._cli import main

TRACES = Path(__file__).parent / "traces"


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
        ("pools --rate 36.1 --ttft-target 1 --token-gap-target 0.06", 0.8),
        ("documents --rate 156 --ttft-target 1 --token-gap-target 0.06", 0.85),
        ("agents --rate 90 --ttft-target 1 --token-gap-target 0.06", 0.62),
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


@pytest.mark.parametrize(("hardware", "step_seconds"), [("h100", 0.0063), ("l4", 0.062)])
def test_hardware_sets_the_replicas_speed(capsys, hardware, step_seconds):
    overall = replay(capsys, "--workload", "batch", "--rate", "1", "--hardware", hardware)["overall"]
    assert overall["token_gap"]["p50"] == pytest.approx(step_seconds, rel=0.02)


def test_given_kv_cache_sizes_override_the_hardwares(capsys):
    flags = ["--workload", "documents", "--duration", "1", "--hardware", "h100", "--replica-kv-tokens", "512"]
    overall = replay(capsys, *flags)["overall"]
    assert overall["failed"] == overall["sent"] > 0


async def test_clients_hang_up_when_their_patience_ends_on_either_clock(served, sim, capsys):
    client = await served(sim(step_ms=1000))
    for where in (["--hardware", "cpu"], ["--url", client.url]):
        flags = ["--workload", "batch", "--rate", "3", "--patience", "0.1", *where]
        report = await asyncio.to_thread(replay, capsys, *flags)
        assert (report["overall"]["failed"], report["failures"]) == (3, {"client left": 3})


def test_an_azure_trace_keeps_its_times_and_shares_nothing(capsys):
    report = replay(capsys, "--trace", str(TRACES / "azure_style.csv"))
    assert (report["trace"]["requests"], report["duration"]) == (12, pytest.approx(22.507, abs=0.001))
    assert report["overall"]["hit_rate"] == 0


def test_a_bailian_trace_is_in_seconds_and_shares_blocks_of_16_tokens(capsys):
    report = replay(capsys, "--trace", str(TRACES / "bailian_style.jsonl"))
    assert (report["trace"]["block_tokens"], report["duration"]) == (16, 10)
    assert report["overall"]["hit_rate"] > 0.4


def test_a_replay_asks_for_a_unit_and_then_says_how_it_read_the_trace(capsys, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("time,isl,osl,hash_ids\n0,900,9,1\n4,0,0,\n6,90,9,1\n")
    assert main(["replay", "--trace", str(trace), "--block-size", "64"]) == 2
    assert "--time-unit" in capsys.readouterr().err
    assert main(["replay", "--trace", str(trace), "--block-size", "64", "--time-unit", "s"]) == 0
    out = capsys.readouterr().out
    for statement in ("file: 2, timed in seconds", "skipped: 1 failed", "for 64 tokens", "cover 13%"):
        assert statement in out


async def test_a_gateways_own_log_is_replayed_even_if_its_streams_had_no_usage(serve, sim, capsys, tmp_path):
    process, client, start_up = await serve("--backend", sim(), "--access-log")
    await client.post(model="unknown")
    await client.post(stream=True, max_tokens=40)
    lines = [await process.stdout.readline() for _ in range(2)]
    (log := tmp_path / "gateway.log").write_bytes(start_up.encode() + b"\n" + b"".join(lines))
    report = replay(capsys, "--trace", str(log))
    assert (report["trace"]["requests"], report["trace"]["skipped"]["refused"]) == (1, 1)
    assert report["overall"]["output_tokens_per_s"] * report["elapsed"] == pytest.approx(40, abs=2)


def test_a_folder_of_sessions_is_played_turn_by_turn(capsys):
    assert main(["replay", "--sessions", str(TRACES / "sessions"), "--max-context", "2750"]) == 0
    out = capsys.readouterr().out
    for statement in ("Sessions read: 2.", "1 ended early and 0 were left out", "2/2", "5 completed"):
        assert statement in out


def test_a_cap_on_live_tasks_saves_a_thrashing_cache(capsys):
    flags = ["--workload", "tasks", "--tasks", "20", "--replica-kv-tokens", "30000", "--admission", "off"]
    free, capped = replay(capsys, *flags), replay(capsys, *flags, "--max-live", "3")
    assert free["tasks"]["completed"] == capped["tasks"]["completed"] == 20
    assert capped["overall"]["hit_rate"] > 0.8 > 0.4 > free["overall"]["hit_rate"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-live 3", "--max-live needs --workload tasks or --sessions"),
        ("--workload tasks --max-turns 3", "--max-turns needs --sessions"),
        ("--sessions . --rollouts 3", "--rollouts needs --workload tasks"),
        ("--workload tasks --duration 3", "--duration needs --rate"),
        ("--workload tasks --tasks 0", "the number of tasks must be"),
        ("--sessions nowhere", "nowhere: No such file"),
        ("--seed 1 -1", "seed: invalid value"),
    ],
)
def test_a_flag_for_tasks_that_cannot_apply_is_refused(capsys, flags, cause):
    assert main(["replay", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_one_url_with_two_keys_is_refused(capsys, sim):
    url = sim()
    assert main(["replay", "--url", url, "--api-key", "a", "--url", f"{url}/", "--api-key", "b"]) == 2
    assert "twice, with different keys" in capsys.readouterr().err


async def test_each_turn_returns_the_engines_own_reply_and_forces_its_length(stack, capsys):
    said, requests = 'He said "día"\n\\', []

    async def chat(request):
        requests.append((await request.json(), request.headers))
        if not requests[-1][0].get("stream"):
            return web.json_response({"choices": [{"message": {"content": said}}]})
        events = [json.dumps({"choices": [{"delta": {"content": text}}]}) for text in (said[:4], said[4:])]
        return web.Response(text="".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    url = str((await stack.enter_async_context(TestServer(app))).make_url(""))
    flags = ["--sessions", str(TRACES / "sessions/growing.json"), "--pause-scale", "0", "--session-ids"]
    for how in ([], ["--no-stream"]):
        requests.clear()
        await asyncio.to_thread(replay, capsys, *flags, *how, "--url", url, "--model", "m")
        assert [(body["max_tokens"], body["ignore_eos"]) for body, _ in requests] == [
            (n, True) for n in (12, 20, 8)
        ]
        assert len({headers["x-session-id"] for _, headers in requests}) == 1
        for (last, _), (following, _) in pairwise(requests):
            assert following["messages"][:-1] == [*last["messages"], {"role": "assistant", "content": said}]


async def test_gateways_are_compared_on_the_same_requests_each_from_a_cold_cache(served, sim, capsys):
    replica = sim(step_ms=0, prefill_us=0)
    urls = [(await served(replica)).url, replica]
    flags = [
        "--workload",
        "tasks",
        "--tasks",
        "2",
        "--max-live",
        "1",
        "--pause-scale",
        "0",
        "--seed",
        "4",
        "5",
    ]
    flags += ["--url", urls[0], "--url", urls[1], "--replica-urls", replica]
    comparison = await asyncio.to_thread(replay, capsys, *flags)
    first, second = comparison["gateways"]
    assert [first["url"], second["url"]] == urls
    assert [report["seed"] for report in second["reports"]] == [4, 5]
    hits = first["figures"]["hit_rate"]
    assert hits["min"] < hits["mean"] < hits["max"] < 0.95
    assert second["figures"]["hit_rate"] == pytest.approx(hits, abs=0.005)
    assert await asyncio.to_thread(main, ["replay", *flags]) == 0
    assert "Throughput over the first's" in capsys.readouterr().out


async def test_a_gateway_that_sheds_tasks_gets_no_ratio_and_each_gets_only_its_own_key(stack, sim, capsys):
    keys = set()

    async def refuse(request):
        keys.add(request.headers.get("authorization"))
        return web.Response(status=429, headers={"retry-after": "0"})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", refuse)
    shedding = str((await stack.enter_async_context(TestServer(app))).make_url(""))
    flags = [
        "--workload",
        "tasks",
        "--tasks",
        "1",
        "--pause-scale",
        "0",
        "--seed",
        "1",
        "--model",
        "sim-model",
    ]
    flags += [
        "--url",
        sim(step_ms=0, prefill_us=0),
        "--api-key",
        "first",
        "--url",
        shedding,
        "--api-key",
        "second",
    ]
    _, second = (await asyncio.to_thread(replay, capsys, *flags))["gateways"]
    assert (second["figures"]["tasks_given_up"]["max"], second["figures"]["throughput_over_first"]) == (
        1,
        None,
    )
    assert keys == {"Bearer second"}
