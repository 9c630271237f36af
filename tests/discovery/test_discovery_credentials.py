"""How the gateway proves who it is to the API server, over TLS."""

import base64
import json
import os
import ssl

import pytest
import trustme
from kvgate._discovery.k8s.credentials import Credentials
from kvgate._discovery.source import Unavailable

from tests.discovery.mock_apiserver import MockApiServer
from tests.gateway.harness import until

CA = trustme.CA()


@pytest.fixture
def secure(stack, tmp_path):
    async def start(name="127.0.0.1", wants_certificate=False):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        CA.issue_cert(name).configure_cert(tls)
        server = await MockApiServer().start(tls)
        stack.push_async_callback(server.stop)
        if wants_certificate:
            CA.configure_trust(tls)
            tls.verify_mode, server.token = ssl.CERT_REQUIRED, None
        CA.cert_pem.write_to_path(tmp_path / "ca.crt")
        return server

    return start


@pytest.mark.parametrize("in_cluster", [True, False])
async def test_a_rotated_token_is_picked_up(secure, followed, kubeconfig, monkeypatch, tmp_path, in_cluster):
    api = await secure()
    if in_cluster:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    else:
        cluster = {"server": f"https://127.0.0.1:{api.port}", "certificate-authority": "ca.crt"}
        kubeconfig(cluster, {"tokenFile": "token"})
    (tmp_path / "token").write_text(api.token + "\n")
    published = followed()
    await until(lambda: api.watched)
    api.token = "second-token"
    (tmp_path / "token").write_text(api.token)
    api.send(None)
    await until(lambda: len(api.asked) == 3 and api.watched)
    assert published == [[]]


async def test_a_client_certificate_is_presented(secure, followed, kubeconfig):
    api, client = await secure("kubernetes.test", wants_certificate=True), CA.issue_cert("gateway.test")

    def data(blob):
        return base64.b64encode(blob.bytes()).decode()

    kubeconfig(
        {
            "server": f"https://127.0.0.1:{api.port}",
            "certificate-authority-data": data(CA.cert_pem),
            "tls-server-name": "kubernetes.test",
        },
        {
            "client-certificate-data": data(client.cert_chain_pems[0]),
            "client-key-data": data(client.private_key_pem),
        },
    )
    published = followed()
    assert await until(lambda: published) == [[]]


async def test_a_plugins_client_certificate_is_presented(secure, followed, kubeconfig):
    api, client = await secure(wants_certificate=True), CA.issue_cert("gateway.test")
    status = {
        "clientCertificateData": client.cert_chain_pems[0].bytes().decode(),
        "clientKeyData": client.private_key_pem.bytes().decode(),
    }
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "printf",
        "args": ["%s", json.dumps({"status": status})],
    }
    kubeconfig(
        {"server": f"https://127.0.0.1:{api.port}", "certificate-authority": "ca.crt"}, {"exec": plugin}
    )
    published = followed()
    assert await until(lambda: published) == [[]]


async def test_of_several_kubeconfig_files_the_first_sets_the_context(monkeypatch, tmp_path):
    for name in ("first", "second"):
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name}}],
            "clusters": [{"name": name, "cluster": {"server": f"https://{name}.test"}}],
        }
        (tmp_path / name).write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'first'}{os.pathsep}{tmp_path / 'second'}")
    assert (await Credentials().load()).server == "https://first.test"


async def test_a_server_with_the_wrong_certificate_gets_no_token(secure, followed, kubeconfig, caplog):
    api = await secure("other.test")
    kubeconfig({"server": f"https://127.0.0.1:{api.port}", "certificate-authority": "ca.crt"}, {"token": "t"})
    published = followed()
    assert await until(lambda: published) == [None]
    assert "certificate verify failed" in caplog.text
    assert api.asked == []


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ({"auth-provider": {"name": "gcp"}}, "uses `auth-provider`, which is not supported"),
        ({"tokenFile": "missing"}, "cannot read .*missing: No such file"),
        ({"token": "two\nlines"}, "not one word"),
        ({"client-certificate-data": "bm8="}, "certificate or key .* not usable"),
    ],
)
async def test_a_user_that_cannot_be_used_is_explained(kubeconfig, user, cause):
    kubeconfig({"server": "https://127.0.0.1:1"}, user)
    with pytest.raises(Unavailable, match=cause):
        await Credentials().load()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "not a Kubernetes pod, and KUBECONFIG is not set"),
        ("", "no current-context"),
        ("current-context: c", "no context named `c`"),
        ("{current-context: c, contexts: [{name: c, context: {}}]}", "has no 'cluster'"),
        ('token: "secret', "not a valid kubeconfig$"),
    ],
)
async def test_a_kubeconfig_that_cannot_be_used_is_explained(monkeypatch, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "config").write_text(text)
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(Unavailable, match=cause):
        await Credentials().load()
