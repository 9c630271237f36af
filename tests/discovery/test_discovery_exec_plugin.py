"""Credentials from a kubeconfig's `exec` plugin, which is a shell script here."""

import json

import psutil
import pytest
from kvgate._discovery.k8s import exec_plugin
from kvgate._discovery.k8s.credentials import Credentials
from kvgate._discovery.source import Unavailable

from tests.gateway.harness import until

API_VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
def plugin(api, kubeconfig, tmp_path):
    """Makes a script the user's plugin. It runs in `tmp_path`, and adds a line to the file `runs` there."""

    def install(script, **settings):
        path = tmp_path / "plugin"
        path.write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\necho >> runs\n{script}\n')
        path.chmod(0o700)
        user = {"exec": {"apiVersion": API_VERSION, "command": "./plugin"} | settings}
        kubeconfig({"server": f"http://127.0.0.1:{api.port}"}, user)

    return install


def printing(**status):
    return f"echo '{json.dumps({'apiVersion': API_VERSION, 'kind': 'ExecCredential', 'status': status})}'"


@pytest.mark.parametrize(
    ("expiry", "runs"),
    [(None, 1), ("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2)],
    ids=["no-expiry", "valid", "expired"],
)
async def test_a_token_is_kept_until_it_expires(api, plugin, followed, tmp_path, expiry, runs):
    plugin(printing(token=api.token, expirationTimestamp=expiry))
    published = followed()
    await until(lambda: api.watched)
    assert (published, len(api.asked)) == ([[]], 2)
    assert (tmp_path / "runs").read_text().count("\n") == runs


async def test_a_refused_token_is_replaced(api, plugin, followed):
    plugin(printing(token=api.token))
    published = followed()
    await until(lambda: api.watched)
    api.token = "second-token"
    plugin(printing(token=api.token))
    api.send(None)
    await until(lambda: len(api.asked) > 3 and api.watched and published[-1] == [])


async def test_a_token_is_not_kept_when_the_kubeconfig_changes(plugin):
    credentials = Credentials()
    plugin(printing(token="for-one-cluster"), args=["one"])
    await credentials.load()
    plugin(printing(token="for-another"), args=["another"])
    assert (await credentials.load()).token == "for-another"


async def test_a_plugin_gets_its_arguments_its_variables_and_the_cluster(api, plugin, tmp_path):
    plugin(
        f'echo "$1 $REGION" > given; echo "$KUBERNETES_EXEC_INFO" > info; {printing(token="t")}',
        args=["get-token"],
        env=[{"name": "REGION", "value": "north"}],
        provideClusterInfo=True,
    )
    await Credentials().load()
    assert (tmp_path / "given").read_text() == "get-token north\n"
    assert json.loads((tmp_path / "info").read_text()) == {
        "apiVersion": API_VERSION,
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": {"server": f"http://127.0.0.1:{api.port}"}},
    }


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        pytest.param("exit 3", {}, "exited with status 3$", id="fails"),
        pytest.param("", {"command": "./missing"}, "cannot run .* No such file", id="missing"),
        pytest.param("echo secret", {}, "did not print an ExecCredential [a-z ]+certificate$", id="not-json"),
        pytest.param(printing(), {}, "did not print an ExecCredential", id="no-credential"),
        pytest.param("head -c 3000000 /dev/zero", {}, "printed over", id="too-much-output"),
        pytest.param("", {"interactiveMode": "Always"}, "needs a terminal", id="interactive"),
    ],
)
async def test_a_plugin_that_gives_no_credential_is_explained(plugin, script, settings, cause):
    plugin(script, **settings)
    with pytest.raises(Unavailable, match=cause):
        await Credentials().load()


async def test_a_plugin_that_hangs_is_stopped_with_its_children(plugin, monkeypatch, tmp_path):
    monkeypatch.setattr(exec_plugin, "MAX_RUN_SECONDS", 1)
    plugin("sleep 60 & echo $! > child; wait")
    with pytest.raises(Unavailable, match="did not finish within 1 s"):
        await Credentials().load()

    def child_has_ended():
        try:
            return psutil.Process(int((tmp_path / "child").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(child_has_ended)
