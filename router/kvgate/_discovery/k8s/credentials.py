"""Where the Kubernetes API server is, and how to prove who is asking."""

import base64
import os
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kvgate._discovery.source import Unavailable
from kvgate._support.process import address

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_UNSUPPORTED = ("exec", "auth-provider", "username", "as", "insecure-skip-tls-verify", "proxy-url")


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext
    token: str | None = field(repr=False)
    server_name: str | None = None


def load_access() -> Access:
    """Reads the files anew, since tokens and certificates are rotated under a running process."""
    try:
        if paths := [Path(path) for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]:
            return _from_kubeconfig(paths)
        if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
            return Access(
                address(host, int(os.environ.get("KUBERNETES_SERVICE_PORT", 443)), tls=True),
                ssl.create_default_context(cadata=(SERVICE_ACCOUNT / "ca.crt").read_text()),
                _check_token((SERVICE_ACCOUNT / "token").read_text()),
            )
    except ssl.SSLError as error:
        raise Unavailable(f"a certificate or key for the API server is not usable: {error}") from None
    except OSError as error:
        raise Unavailable(f"cannot read {error.filename}: {error.strerror}") from None
    raise Unavailable("this is not a Kubernetes pod, and KUBECONFIG is not set")


def _from_kubeconfig(paths: list[Path]) -> Access:
    try:
        files = [(path.parent, yaml.safe_load(path.read_bytes()) or {}) for path in paths]
        current = next(filter(None, (config.get("current-context") for _, config in files)), None)
        if current is None:
            raise Unavailable("KUBECONFIG has no current-context")
        context = _entry(files, "context", current)
        cluster = _entry(files, "cluster", context["cluster"])
        user = _entry(files, "user", context["user"]) if context.get("user") else {}
        for name in _UNSUPPORTED:
            if user.get(name) or cluster.get(name):
                raise Unavailable(
                    f"KUBECONFIG uses `{name}`, which is not supported: give a token or a client "
                    "certificate, or go through `kubectl proxy`"
                )
        token = (user["folder"] / user["tokenFile"]).read_text() if "tokenFile" in user else user.get("token")
        return Access(
            cluster["server"],
            _tls(cluster, user),
            _check_token(token) if token else None,
            cluster.get("tls-server-name"),
        )
    except KeyError as error:
        raise Unavailable(f"an entry of KUBECONFIG has no {error}") from None
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        # The parser's message would quote the line, which may hold a token.
        raise Unavailable(f"{os.environ['KUBECONFIG']} is not a valid kubeconfig") from None


def _entry(files: list[tuple[Path, Any]], kind: str, name: str) -> dict[str, Any]:
    """The first of that name wins, as in kubectl. Paths in it are relative to its `folder`."""
    for folder, config in files:
        for entry in config.get(f"{kind}s") or []:
            if entry["name"] == name:
                return {**(entry[kind] or {}), "folder": folder}
    raise Unavailable(f"KUBECONFIG has no {kind} named `{name}`")


def _pem(entry: dict[str, Any], name: str) -> str | None:
    if data := entry.get(f"{name}-data"):
        return base64.b64decode(data).decode()
    return Path(entry["folder"], entry[name]).read_text() if entry.get(name) else None


def _tls(cluster: dict[str, Any], user: dict[str, Any]) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=_pem(cluster, "certificate-authority"))
    if certificate := _pem(user, "client-certificate"):
        # `ssl` takes a key only from a file. This one is its owner's alone, and gone at once.
        with tempfile.NamedTemporaryFile("w") as file:
            print(certificate, _pem(user, "client-key") or "", sep="\n", file=file, flush=True)
            # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(file.name, password="")
    return context


def _check_token(text: str) -> str:
    # httpx's error for a bad header would put the token in the log.
    if not re.fullmatch(r"[!-~]+", token := text.strip()):
        raise Unavailable("the token for the API server is empty, or is not one word of ASCII")
    return token
