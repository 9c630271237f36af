"""A gateway that takes its replicas from a mock API server."""

import asyncio
import ssl

import kvgate
import pytest
import trustme
from kvgate._core import SimServer

from tests.discovery.mock_apiserver import endpoint, endpoint_slice
from tests.gateway.harness import connected, under_rust, until
from tests.gateway.mock_engine import MockEngine


@pytest.fixture
def pod(stack, api):
    """Starts a replica, and gives its URL and a function that lists it. Replicas differ only by port."""

    def start():
        server = SimServer({"model": "m", "step_ms": 2, "prefill_us": 2}, "127.0.0.1", 0)
        stack.callback(server.close)

        def show(name, **conditions):
            api.put(endpoint_slice(name, endpoint("127.0.0.1", name, **conditions), ports={"": server.port}))

        return f"http://127.0.0.1:{server.port}", show

    return start


async def start_gateway(stack, discover="k8s://llm/engine", **more):
    port = await stack.enter_async_context(under_rust(kvgate.Settings(port=0, discover=discover, **more)))
    return await stack.enter_async_context(connected(f"http://127.0.0.1:{port}"))


async def test_a_terminating_pod_finishes_its_stream_and_an_outage_keeps_the_rest(stack, api, pod):
    (old, show_old), (new, show_new) = pod(), pod()
    show_old("old")
    gateway = await start_gateway(stack)
    stream = gateway.spawn(stream=True, max_tokens=500)
    await until(lambda: gateway.total("in_flight_requests"))
    await until(lambda: api.watched)

    show_new("new")
    await until(lambda: gateway.metric("backend_healthy", backend=new))
    show_old("old", ready=False, terminating=True)
    await until(lambda: gateway.total("draining"))
    assert {(await gateway.post()).backend for _ in range(4)} == {new}
    api.delete("old")
    reply = await stream
    assert (reply.backend, reply.cut) == (old, False)
    assert reply.body.endswith(b"[DONE]\n\n")

    async def is_down():
        return await gateway.metric("discovery_up") == 0

    await api.stop()
    await until(is_down)
    assert (await gateway.post()).backend == new


async def test_the_only_pod_is_replaced_in_one_change_with_no_request_refused(stack, api, pod):
    (_, show_old), (new, show_new) = pod(), pod()
    show_old("old")
    gateway = await start_gateway(stack)
    await until(lambda: api.watched)

    async def ask_until_moved():
        for _ in range(2000):
            reply = await gateway.post(max_tokens=1)
            assert reply.status == 200, reply.body
            if reply.backend == new:
                return
        pytest.fail("the new pod never served")

    asking = asyncio.gather(*(ask_until_moved() for _ in range(4)))
    # The watch is not told of these two changes, so that both come in the list that follows.
    send, api.send = api.send, lambda _: None
    show_new("new")
    show_old("old", ready=False, terminating=True)
    api.send = send
    api.send_event("ERROR", {"code": 410})
    await asking


@pytest.mark.parametrize(("name", "is_served"), [("engine.llm.svc", True), ("other.llm.svc", False)])
async def test_a_pod_over_https_must_have_the_services_name(stack, api, tmp_path, name, is_served):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(tls)
    authority.cert_pem.write_to_path(roots := tmp_path / "roots.pem")
    engine = await MockEngine(tls=tls).start()
    stack.push_async_callback(engine.stop)
    api.put(endpoint_slice("s", endpoint("127.0.0.1"), ports={"https": engine.port}))
    gateway = await start_gateway(stack, "k8s+https://llm/engine", backend_ca=roots)
    assert (await gateway.post()).status == (200 if is_served else 503)
