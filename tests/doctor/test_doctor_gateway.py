"""A gateway's URL stands for the engines behind it."""

import asyncio

import httpx
import pytest
from kvgate._config.settings import Settings
from kvgate._doctor.live.survey import is_same_host_from_here
from kvgate._web.server import running


async def behind_gateway(doctor, *backends):
    async with running(Settings(backends=list(backends), port=0)) as (_, front):
        return await asyncio.to_thread(doctor, f"127.0.0.1:{front.port}")


async def test_each_replica_gets_its_own_verdict(doctor, sim):
    healthy, small = sim(), sim(engine="sglang", kv_tokens=3072)
    result = await behind_gateway(doctor, healthy, small)
    assert result.problems == [None, None, ("kv_pool", "together")]
    assert [entry["engine"] for entry in result.profile["engines"]] == ["kvgate", "vllm", "sglang"]
    assert f"Trouble at {small}." in result.text


async def test_a_crash_spares_the_other_replicas(doctor, sim):
    first, second = sim(fault="prefill"), sim(fault="prefill")
    result = await behind_gateway(doctor, first, second)
    assert result.problems == [None, ("activations", "long")]
    assert httpx.get(f"{second}/health", trust_env=False).is_success


async def test_a_replica_that_is_out_of_service_is_reported(doctor, sim, stub):
    result = await behind_gateway(doctor, sim(), stub({"/v1/models": (503, {})}))
    assert (result.status, result.problems) == (1, [("other", "serving"), None, None])
    assert "/v1/models answered 503" in result.text


def test_replicas_that_refuse_doctor_are_tested_through_the_gateway(doctor, sim, stub):
    engine = sim()
    row = {"name": "a", "url": stub({}, key="the gateway's own"), "healthy": True, "engine": "vllm"}
    row |= {
        "models": ["sim-model"],
        "context_tokens": 2048,
        "kv_capacity_tokens": 40_000,
        "engine_preemptions": 0,
    }

    def relay(body):
        row["engine_preemptions"] += body["max_tokens"] > 100
        return 200, httpx.post(f"{engine}/v1/completions", json=body, trust_env=False).text

    gateway = stub({"/admin/backends": (200, {"backends": [row]}), "/v1/completions": relay}, key="mine")
    result = doctor(gateway, "--api-key", "mine", "--concurrency", "2")
    assert result.problems == [("kv_pool", "together")]
    assert "went through the gateway" in result.text


@pytest.mark.parametrize(
    ("backend", "gateway", "same"),
    [
        ("http://127.0.0.1:8000", "http://gateway.example", False),
        ("http://[::1]:8000", "http://gateway.example", False),
        ("http://localhost:8000", "http://127.0.0.1:8080", True),
        ("http://engine.example", "http://gateway.example", True),
    ],
)
def test_a_remote_gateways_loopback_is_not_taken_for_ours(backend, gateway, same):
    assert is_same_host_from_here(backend, gateway) == same
