"""How a source is spelled, and what it yields."""

import re
from dataclasses import dataclass

from kvgate._support.process import address

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_FORMS = {
    "k8s": re.compile(rf"(?P<namespace>{_LABEL})/(?P<name>{_LABEL})(?::(?P<port>{_LABEL}))?"),
    # Docker's names may have underscores.
    "dns": re.compile(r"(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?):(?P<port>\d{1,10})", re.ASCII),
}
_EXPECTED = {"k8s": "k8s://NAMESPACE/SERVICE[:PORT]", "dns": "dns://NAME:PORT"}


@dataclass(frozen=True)
class Found:
    url: str
    #: The name that its certificate and `Host` header have, where that is not the URL's.
    server_name: str | None = None
    draining: bool = False


#: The whole list, or why it cannot be had.
Update = list[Found] | str


class Unavailable(Exception):
    """Why a source gives no list, in words for an operator."""


@dataclass(frozen=True)
class Source:
    kind: str
    tls: bool
    name: str
    #: A number, or the name of a Service's port.
    port: int | str | None
    namespace: str | None

    @classmethod
    def parse(cls, text: str) -> "Source":
        scheme, _, rest = text.strip().lower().partition("://")
        kind = scheme.removesuffix("+https")
        if kind not in _FORMS:
            raise ValueError(f"expected {' or '.join(_EXPECTED.values())}; for TLS, k8s+https or dns+https")
        if not (match := _FORMS[kind].fullmatch(rest.removesuffix("/"))):
            raise ValueError(f"expected {_EXPECTED[kind]}")
        port = int(match["port"]) if (match["port"] or "").isdigit() else match["port"]
        if isinstance(port, int) and not 0 < port < 65_536:
            raise ValueError(f"a port must be from 1 to 65535, got {port}")
        return cls(kind, scheme != kind, match["name"], port, match.groupdict().get("namespace"))

    def __str__(self) -> str:
        place = f"{self.namespace}/{self.name}" if self.namespace else self.name
        return f"{self.kind}{'+https' * self.tls}://{place}{f':{self.port}' if self.port else ''}"

    def found(self, host: str, port: int, draining: bool = False) -> Found:
        # A certificate cannot name addresses that come and go, so it is checked against the stable name.
        name = f"{self.name}.{self.namespace}.svc" if self.namespace else self.name.removesuffix(".")
        return Found(address(host, port, self.tls), name if self.tls else None, draining)


def check_source(text: str) -> str:
    """The source in its usual spelling. Raises `ValueError` if it is not one."""
    return str(Source.parse(text))
