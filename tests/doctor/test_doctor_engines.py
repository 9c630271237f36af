"""The three stages, against simulated replicas and against servers that answer as real engines do."""

import json
import subprocess
import sys

import httpx
import pytest

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."


def completion(body):
    event = {
        "choices": [{"text": "a", "finish_reason": "length"}],
        "usage": {"prompt_tokens": 2 * body["prompt"].count(" ")},
    }
    return 200, f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"


def vllm_routes(complete=completion, blocks=96):
    labels = f'block_size="32",num_gpu_blocks="{blocks}",num_gpu_blocks_override="{blocks}",engine="0"'
    return {
        "/v1/models": (200, {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 2048}]}),
        "/metrics": (200, f'vllm:cache_config_info{{{labels},gpu_memory_utilization="0.92"}} 1.0\n'),
        "/health": (200, ""),
        "/v1/completions": complete,
    }


def generated(url):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total")]


@ENGINES
def test_a_healthy_engine_is_healthy(doctor, sim, engine):
    result = doctor(sim(engine=engine))
    assert (result.status, result.problems, result.flags) == (0, [None], [])
    assert "Healthy" in result.raw


def test_doctor_sends_what_it_announced_and_none_of_it_is_cached(doctor, sim):
    url = sim()
    announced = doctor(url).text
    doctor(url)
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    totals = {line.split("{")[0]: float(line.split()[-1]) for line in lines if line.startswith("vllm:")}
    assert "Sending 10 requests of about 6,096 tokens" in announced
    assert totals["vllm:prompt_tokens_total"] + totals["vllm:generation_tokens_total"] == 2 * 6096
    assert totals["vllm:prefix_cache_hits_total"] == 0


@pytest.mark.parametrize(
    ("engine", "cap"), [("vllm", "--max-num-seqs 5"), ("sglang", "--max-running-requests 6")]
)
def test_a_small_kv_cache_shows_in_the_third_stage(doctor, sim, engine, cap):
    result = doctor(sim(engine=engine, kv_tokens=3072))
    assert (result.status, result.problems) == (1, [("kv_pool", "together")])
    assert "1. Raise the memory fraction" in result.text
    assert cap in result.flags


@pytest.mark.parametrize(
    "config", [{"max_running": 2}, {"engine": "sglang", "max_running": 4, "kv_tokens": 3072}]
)
def test_waiting_for_a_cap_on_running_requests_is_no_trouble(doctor, sim, config):
    assert doctor(sim(**config)).problems == [None]


def test_a_kv_cache_below_the_context_shows_in_the_second_stage(doctor, sim):
    result = doctor(sim(engine="sglang", kv_tokens=9000, max_model_len=16384))
    assert (result.problems, result.flags[0]) == ([("kv_pool", "long")], "--context-length 8960")


@ENGINES
@pytest.mark.parametrize(
    ("fault", "stage", "headline", "setting"),
    [
        ("prefill", "long", "for prefill", "prefill_chunk"),
        ("batch", "together", "for a batch", "max_running"),
    ],
)
def test_a_crash_gets_its_cause_and_the_advice_cures_it(doctor, sim, engine, fault, stage, headline, setting):
    result = doctor(sim(engine=engine, fault=fault))
    assert result.problems == [("activations", stage)]
    assert f"most likely memory {headline}" in result.text
    assert "1. Lower the memory fraction" in result.text
    cured = sim(engine=engine, fault=fault, **{setting: int(result.flags[1].split()[-1])})
    assert doctor(cured).problems == [None]


@pytest.mark.parametrize(
    ("engine", "fault", "headline"), [("vllm", "prefill", "prefill"), ("sglang", "batch", "a batch")]
)
def test_the_log_of_a_crash_gives_the_same_cause(doctor, read_log, engine, fault, headline):
    flags = f"sim --port 0 --max-model-len 2048 --engine {engine} --fault {fault}".split()
    with subprocess.Popen(
        [sys.executable, "-m", "kvgate", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as replica:
        try:
            doctor(replica.stdout.readline().split()[-1].decode())
            _, log = replica.communicate(timeout=60)
        finally:
            replica.kill()
    assert replica.returncode == 1
    assert f"Trouble: memory for {headline}" in read_log(log).text


def test_one_data_parallel_rank_takes_all_the_load(doctor, sim):
    url = sim(ranks=2, kv_tokens=3072)
    assert doctor(url).problems == [("kv_pool", "together")]
    assert generated(url)[1] == 0


def test_an_engine_that_hangs_is_not_blamed_on_memory(doctor, sim):
    result = doctor(sim(step_ms=1e6), "--timeout", "100ms")
    assert (result.problems, result.flags) == ([("other", "short")], [])
    assert "raise --timeout" in result.text


def test_a_full_queue_is_not_blamed_on_memory(doctor, sim):
    result = doctor(sim(max_queued=1))
    assert (result.problems, result.flags) == ([("other", "together")], [])
    assert "HTTP 503" in result.text


def test_vllm_that_dies_inside_a_stream_is_noticed(doctor, stub):
    def complete(body):
        if len(body["prompt"]) < 1000:
            return completion(body)
        routes["/health"] = 503, ""
        return 200, f"data: {json.dumps({'error': {'message': DEAD, 'code': 500}})}\n\ndata: [DONE]\n\n"

    routes = vllm_routes(complete)
    result = doctor(stub(routes))
    assert result.problems == [("activations", "long")]
    assert DEAD in result.text


def test_a_kv_cache_that_a_flag_sizes_is_enlarged_by_that_flag(doctor, stub):
    assert doctor(stub(vllm_routes())).flags == ["--num-gpu-blocks-override 192", "--max-num-seqs 5"]


def test_prompts_are_sized_by_the_engines_count_and_replies_forced_by_min_tokens(doctor, stub):
    bodies = []
    doctor(stub(vllm_routes(lambda body: bodies.append(body) or completion(body))))
    assert 1800 < max(2 * body["prompt"].count(" ") + body["max_tokens"] for body in bodies) <= 2048
    assert all(body["min_tokens"] == body["max_tokens"] and "ignore_eos" not in body for body in bodies)


def test_an_engine_that_refuses_min_tokens_is_still_tested(doctor, stub):
    refusal = 400, {"error": {"message": "min_tokens is not supported with speculative decoding."}}
    routes = vllm_routes(lambda body: refusal if "min_tokens" in body else completion(body), blocks=1000)
    assert doctor(stub(routes)).problems == [None]


def test_a_key_is_sent_but_neither_shown_nor_saved(doctor, stub):
    info = {
        "max_total_num_tokens": 9000,
        "max_req_len": 2048,
        "mem_fraction_static": 0.719,
        "api_key": "hush",
    }
    routes = {
        "/v1/models": (200, {"data": [{"id": "m", "owned_by": "sglang"}]}),
        "/server_info": (200, info),
        "/v1/completions": (400, {"object": "error", "message": "bad request with Bearer hush"}),
    }
    url = stub(routes, key="hush")
    assert "answered 401. Give its key with --api-key" in doctor(url).text
    assert "does not take the key" in doctor(url, "--api-key", "other").text
    result = doctor(url, "--api-key", "hush")
    assert result.profile["engines"][0]["settings"]["memory_fraction"] == 0.719
    assert "hush" not in result.raw + json.dumps(result.profile)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the URL"),
        (["ftp://x"], "expected a URL"),
        ([__file__], "--log"),
        (["--log", "no-such.log"], "cannot read no-such.log"),
        (["127.0.0.1", "--log", "x"], "not allowed with"),
        (["--concurrency", "0"], "from 2 to 256"),
        (["--timeout", "nan"], "expected a duration"),
    ],
)
def test_bad_input_is_named(doctor, arguments, message):
    result = doctor(*arguments)
    assert result.status == 2
    assert message in result.text


def test_a_server_that_is_no_engine_or_is_gone_is_named(doctor, stub, sim):
    assert "is not an engine or a kvgate gateway" in doctor(stub({})).text
    url = sim(fault="prefill")
    doctor(url)
    assert "give its log: --log FILE" in doctor(url).text
