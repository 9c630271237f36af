import asyncio

import pytest
import yaml
from kvgate._discovery import dns, follow
from kvgate._discovery.k8s import credentials, watch

from tests.discovery.mock_apiserver import MockApiServer


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Shortens the waits, and hides any real cluster that the tests happen to run in."""
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(watch, "MIN_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(watch, "MAX_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(dns, "POLL_SECONDS", 0.01)


@pytest.fixture
def kubeconfig(monkeypatch, tmp_path):
    def write(cluster, user):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "clusters": [{"name": "k", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    return write


@pytest.fixture
async def api(stack, kubeconfig):
    server = await MockApiServer().start()
    stack.push_async_callback(server.stop)
    kubeconfig({"server": f"http://127.0.0.1:{server.port}"}, {"token": server.token})
    return server


@pytest.fixture
def followed(stack):
    """Follows a source, and gives the growing list of what it has published."""

    def start(source="k8s://llm/engine", then=None):
        published = []

        async def publish(found):
            published.append(found)
            if then:
                await then()

        async def stop():
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        task = asyncio.create_task(follow(source, publish))
        stack.push_async_callback(stop)
        return published

    return start
