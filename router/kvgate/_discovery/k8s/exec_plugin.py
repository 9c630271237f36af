"""Runs a kubeconfig's `exec` credential plugin, such as `aws eks get-token` or `gke-gcloud-auth-plugin`.

The plugin gets an `ExecCredential` object in the variable `KUBERNETES_EXEC_INFO`, and prints one back that
holds a token or a client certificate. What it writes to standard error goes to the gateway's.
"""

import asyncio
import base64
import contextlib
import json
import os
import signal
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from kvgate._discovery.k8s.kubeconfig import Context, Entry
from kvgate._discovery.source import Unavailable

MAX_RUN_SECONDS = 30.0
_CLEANUP_SECONDS = 1.0
_MAX_OUTPUT_BYTES = 1 << 20
#: A credential is renewed this long before it expires, so that it is still valid when it reaches the server.
_RENEWAL_MARGIN = timedelta(seconds=10)
#: The extension of a cluster that holds its settings for plugins.
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, repr=False)
class Credential:
    """What proves who is asking: a bearer token, a client certificate with its key, or both."""

    token: str | None = None
    certificate_pem: str | None = None
    key_pem: str | None = None
    #: `None` if it is good until the server refuses it.
    expires_at: datetime | None = None

    @property
    def needs_renewal(self) -> bool:
        return self.expires_at is not None and datetime.now(UTC) + _RENEWAL_MARGIN >= self.expires_at


async def run_plugin(context: Context) -> Credential:
    plugin = context.user.values["exec"]
    command = plugin["command"]
    name = f"the credential plugin `{command}`"
    if plugin.get("interactiveMode") == "Always":
        raise Unavailable(f"{name} needs a terminal, which a gateway does not give it")
    # As in kubectl, a bare name is looked up on PATH, and any other path is relative to the kubeconfig.
    program = str((context.user.folder / command).absolute()) if os.sep in command else command
    environment = os.environ | {variable["name"]: variable["value"] for variable in plugin.get("env") or []}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps(_request(plugin, context.cluster))
    try:
        output = await _run([program, *(plugin.get("args") or [])], environment, name)
    except TimeoutError:
        raise Unavailable(f"{name} did not finish within {MAX_RUN_SECONDS:g} s") from None
    except OSError as error:
        raise Unavailable(f"cannot run {name}: {error.strerror}") from None
    try:
        return _parse_reply(output)
    except (ValueError, KeyError, TypeError, AttributeError):
        # The output is not quoted, since it may hold a token.
        raise Unavailable(f"{name} did not print an ExecCredential with a token or a certificate") from None


def _request(plugin: dict[str, Any], cluster: Entry) -> dict[str, Any]:
    spec: dict[str, Any] = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    return {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}


def _cluster_info(cluster: Entry) -> dict[str, Any]:
    roots = cluster.pem("certificate-authority")
    extensions = {item["name"]: item["extension"] for item in cluster.values.get("extensions") or []}
    info = {
        "server": cluster.values["server"],
        "tls-server-name": cluster.values.get("tls-server-name"),
        "certificate-authority-data": roots and base64.b64encode(roots.encode()).decode(),
        "config": extensions.get(_CLUSTER_EXTENSION),
    }
    return {key: value for key, value in info.items() if value}


async def _run(arguments: list[str], environment: dict[str, str], name: str) -> bytes:
    # A plugin is often a script. In a session of its own, it can be stopped together with its children.
    process = await asyncio.create_subprocess_exec(
        *arguments,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout is not None
    output = b""
    try:
        async with asyncio.timeout(MAX_RUN_SECONDS):
            while chunk := await process.stdout.read(_MAX_OUTPUT_BYTES):
                output += chunk
                if len(output) > _MAX_OUTPUT_BYTES:
                    raise Unavailable(f"{name} printed over {_MAX_OUTPUT_BYTES} bytes")
            status = await process.wait()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # Reading to the end closes the pipe. The limit is for a child that has left the session with it.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.communicate(), _CLEANUP_SECONDS)
        raise
    if status != 0:
        raise Unavailable(f"{name} exited with status {status}")
    return output


def _parse_reply(output: bytes) -> Credential:
    status = json.loads(output)["status"]
    expiry = status.get("expirationTimestamp")
    credential = Credential(
        token=status.get("token") or None,
        certificate_pem=status.get("clientCertificateData"),
        key_pem=status.get("clientKeyData"),
        expires_at=datetime.fromisoformat(expiry).astimezone(UTC) if expiry else None,
    )
    if not (credential.token or credential.certificate_pem):
        raise ValueError("no credential")
    return credential
