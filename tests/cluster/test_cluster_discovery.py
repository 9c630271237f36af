"""The gateway as the chart's pod would run it, while pods and the API server come and go under load."""

import asyncio
import contextlib
import json
import shutil
import time
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from loadtest.harness.processes import KVGATE
from tests.cluster.control_plane import HOST, PORT, add_address
from tests.gateway.harness import connected, until, words

pytestmark = pytest.mark.timeout(600)

CLIENTS, MAX_REQUESTS_EACH = 6, 2000
WAIT_SECONDS = 90


def create_service(cluster):
    cluster.create("Node", {"name": "node"})
    cluster.create("ServiceAccount", {"name": "default", "namespace": "llm"})
    ports = [{"name": "http", "port": 80, "targetPort": 8000}, {"name": "metrics", "port": 9000}]
    spec = {"selector": {"app": "engine"}, "ports": ports, "ipFamilyPolicy": "RequireDualStack"}
    cluster.create("Service", {"name": "engine", "namespace": "llm"}, spec=spec)


class Pod:
    """A simulated replica, and the Pod that a kubelet would report for it."""

    def __init__(self, cluster, number):
        self.name, self.address, self._cluster = f"engine-{number}", f"10.77.1.{number}", cluster
        self.url, self._addresses = f"http://{self.address}:8000", [self.address, f"fd00:77::{number}"]
        add_address(self.address)
        self.process = cluster.spawn(self.name, [*KVGATE, "sim", "--model=m", f"--host={self.address}"])
        cluster.create(
            "Pod",
            {"name": self.name, "namespace": "llm", "labels": {"app": "engine"}},
            spec={"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]},
        )
        self.set_ready(True)

    def set_ready(self, ready):
        status = {
            "phase": "Running",
            "podIP": self.address,
            "podIPs": [{"ip": address} for address in self._addresses],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        command = f"kubectl patch pod/{self.name} --namespace=llm --subresource=status --type=merge --patch"
        self._cluster.run(*command.split(), json.dumps({"status": status}))

    def terminate(self):
        self._cluster.kubectl(f"delete pod/{self.name} --namespace=llm --wait=false")

    def remove(self):
        self._cluster.kubectl(f"delete pod/{self.name} --namespace=llm --force --grace-period=0")


def start_gateway(cluster):
    """Starts a gateway with the chart's arguments, config file and service account."""
    cluster.helm(
        "install --namespace=edge kvgate", {"image": "kvgate:test", "discover": ["k8s://llm/engine"]}
    )
    pod = cluster.get("deployment/kvgate --namespace=edge")["spec"]["template"]["spec"]
    config = cluster.get("configmap/kvgate --namespace=edge")["data"]["config.yaml"]
    (cluster.folder / "config.yaml").write_text(config)
    account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    account.mkdir(parents=True)
    shutil.copy(cluster.folder / "ca.crt", account)
    token = cluster.kubectl(f"create token {pod['serviceAccountName']} --namespace=edge")
    (account / "token").write_text(token)
    arguments = [word.replace("/etc/kvgate", str(cluster.folder)) for word in pod["containers"][0]["args"]]
    in_pod = {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": str(PORT)}
    cluster.spawn("gateway", [*KVGATE, *arguments], cluster.bare_environment | in_pod)


class Load:
    """Clients that stream without a pause, and checks on what becomes of them."""

    def __init__(self, gateway):
        self.gateway, self.served, self.lost = gateway, Counter(), []
        self.stopping, self._began = False, time.monotonic()

    async def run(self):
        await asyncio.gather(*(self._client(number) for number in range(CLIENTS)))

    async def _client(self, number):
        for turn in range(MAX_REQUESTS_EACH):
            if self.stopping:
                return
            prompt = words(50, seed=turn * CLIENTS + number)
            reply = await self.gateway.post(prompt=prompt, stream=True, max_tokens=40 + 10 * number)
            if reply.status == 200 and reply.body.endswith(b"[DONE]\n\n"):
                self.served[reply.backend] += 1
            else:
                self.lost.append(reply)

    async def expect(self, step, serving, draining=(), up=True):
        """Waits until the gateway lists just these, and then sees that requests go to `serving` alone."""
        wanted = {pod.url: (pod in serving, pod in draining) for pod in (*serving, *draining)}

        async def has_settled():
            await asyncio.sleep(0.2)
            with contextlib.suppress(aiohttp.ClientConnectionError):
                backends = (await self.gateway.state())["backends"]
                return (
                    {b["url"]: (b["healthy"], b["draining"]) for b in backends} == wanted
                    and not any(b["draining"] and b["in_flight_requests"] for b in backends)
                    and await self.gateway.metric("discovery_up") == up
                )

        await until(has_settled, WAIT_SECONDS)
        if serving:
            # What was already running on a pod that has been removed ends first.
            total = self.served.total()
            await until(lambda: self.lost or self.served.total() >= total + 2 * CLIENTS, WAIT_SECONDS)
            before, urls = self.served.copy(), {pod.url for pod in serving}
            await until(lambda: self.lost or (self.served - before).total() >= 3 * CLIENTS, WAIT_SECONDS)
            await until(lambda: self.lost or (self.served - before).keys() >= urls, WAIT_SECONDS)
            assert self.lost == []
            assert (self.served - before).keys() == urls
        print(f"{time.monotonic() - self._began:5.1f} s {self.served.total():5} served  {step}")


async def test_no_request_is_lost_as_pods_and_the_api_server_come_and_go(cluster):
    do = asyncio.to_thread
    create_service(cluster)
    start_gateway(cluster)
    print()
    async with connected("http://127.0.0.1:8080") as gateway:
        load = Load(gateway)
        await load.expect("no pod yet", [])
        assert (await gateway.get("/ready")).status == 503
        one = await do(Pod, cluster, 1)
        await until(lambda: gateway.metric("backend_healthy"), WAIT_SECONDS)
        running = asyncio.create_task(load.run())
        await load.expect("one pod", [one])
        slices = await do(cluster.get, "endpointslices --namespace=llm")
        assert {item["addressType"] for item in slices["items"] if item["endpoints"]} == {"IPv4", "IPv6"}

        two, three = await do(Pod, cluster, 2), await do(Pod, cluster, 3)
        await load.expect("two added", [one, two, three])
        await do(two.set_ready, False)
        await load.expect("one not ready", [one, three], draining=[two])
        await do(two.set_ready, True)
        await load.expect("ready again", [one, two, three])
        await do(one.terminate)
        await load.expect("one terminating", [two, three], draining=[one])
        one.process.kill()
        await do(one.remove)
        await load.expect("stopped and removed", [two, three])

        cluster.api_server.kill()
        await load.expect("API server killed", [two, three], up=False)
        await do(cluster.start_api_server)
        four = await do(Pod, cluster, 4)
        await load.expect("API server back, one added", [two, three, four])
        await do(two.remove)
        await load.expect("one removed without notice", [three, four])

        load.stopping = True
        await running
        print(f"{load.served.total()} streams served, {len(load.lost)} lost")
        assert load.lost == []
