"""Reads the current context from the files that `KUBECONFIG` names, merging them as kubectl does."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kvgate._discovery.source import Unavailable

#: Ignoring one of these would reach the server in another way, or as another user, than the operator meant.
_UNSUPPORTED_KEYS = ("auth-provider", "username", "as", "insecure-skip-tls-verify", "proxy-url")


@dataclass(frozen=True, repr=False)
class Entry:
    """A kubeconfig's cluster, user or context."""

    values: dict[str, Any]
    #: The folder of the file that it came from, to which the paths in it are relative.
    folder: Path

    def pem(self, key: str) -> str | None:
        """A certificate or a key, which is either inline under `KEY-data` or in the file that `KEY` names."""
        if data := self.values.get(f"{key}-data"):
            return base64.b64decode(data).decode()
        return self.file_text(key)

    def file_text(self, key: str) -> str | None:
        path = self.values.get(key)
        return Path(self.folder, path).read_text() if path else None


class Context(NamedTuple):
    cluster: Entry
    user: Entry


def read_current_context(paths: list[Path]) -> Context:
    """Where several files set the current context, or have entries of one name, the first file wins."""
    files = [Entry({**(yaml.safe_load(path.read_bytes()) or {})}, path.parent) for path in paths]
    name = next(filter(None, (file.values.get("current-context") for file in files)), None)
    if name is None:
        raise Unavailable("KUBECONFIG has no current-context")
    context = _find(files, "context", name)
    cluster = _find(files, "cluster", context.values["cluster"])
    user_name = context.values.get("user")
    user = _find(files, "user", user_name) if user_name else Entry({}, context.folder)
    for key in _UNSUPPORTED_KEYS:
        if user.values.get(key) or cluster.values.get(key):
            raise Unavailable(
                f"KUBECONFIG uses `{key}`, which is not supported: give a token, a client certificate or an "
                "`exec` plugin, or go through `kubectl proxy`"
            )
    return Context(cluster, user)


def _find(files: list[Entry], kind: str, name: str) -> Entry:
    for file in files:
        for item in file.values.get(f"{kind}s") or []:
            if item["name"] == name:
                return Entry({**(item[kind] or {})}, file.folder)
    raise Unavailable(f"KUBECONFIG has no {kind} named `{name}`")
