"""Turns a Service's EndpointSlices into a list of replicas."""

import ipaddress
from dataclasses import dataclass
from typing import Any

from kvgate._discovery.source import Source, Unavailable, Update

#: Slices and endpoints together: several times what a gateway can serve, in both families.
MAX_ENTRIES = 32_768


@dataclass(frozen=True, slots=True)
class _Endpoint:
    address: str
    pod: str | None
    ready: bool
    terminating: bool


@dataclass(frozen=True, slots=True)
class _Slice:
    family: str
    #: TCP ports, by name. A Service's only port may have the empty name.
    ports: dict[str, int]
    endpoints: list[_Endpoint]


class Slices:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._slices: dict[str, _Slice] = {}
        self._entries = 0

    def put(self, item: dict[str, Any]) -> None:
        self.drop(item)
        if item["addressType"] not in ("IPv4", "IPv6"):
            return
        ports = {
            port.get("name") or "": int(port["port"])
            for port in item.get("ports") or []
            if port.get("port") and port.get("protocol", "TCP") == "TCP"
        }
        endpoints = [_read_endpoint(endpoint) for endpoint in item.get("endpoints") or []]
        if self._entries + 1 + len(endpoints) > MAX_ENTRIES:
            raise Unavailable(f"the Service has over {MAX_ENTRIES} slices and endpoints")
        self._entries += 1 + len(endpoints)
        self._slices[item["metadata"]["name"]] = _Slice(item["addressType"], ports, endpoints)

    def drop(self, item: dict[str, Any]) -> None:
        if (old := self._slices.pop(item["metadata"]["name"], None)) is not None:
            self._entries -= 1 + len(old.endpoints)

    def replicas(self) -> Update:
        # A dual-stack Service lists each pod in both families. The choice is made for the whole Service, so
        # a pod keeps its URL whichever slice comes first, and every gateway knows it by the same one.
        slices = [s for s in self._slices.values() if s.family == "IPv4"] or list(self._slices.values())
        slices = [s for s in slices if s.endpoints]
        listed = [(e, port) for s in slices if (port := self._port(s.ports)) for e in s.endpoints]
        if slices and not listed:
            ports = {f"{name} {number}".strip() for s in slices for name, number in s.ports.items()}
            offered = ", ".join(sorted(ports)) or "none"
            return f"end the source with :PORT, by name or number, for one of the pods' TCP ports ({offered})"
        # A pod that moves between slices is in both for a while, and one copy may be stale. Termination is
        # never undone, so that copy is the newer. Another pod that has taken over the address is unaffected.
        leaving = {(e.address, e.pod) for e, _ in listed if e.terminating}
        serving = {(e.address, port) for e, port in listed if e.ready and (e.address, e.pod) not in leaving}
        places = sorted({(e.address, port) for e, port in listed})
        return [self._source.found(*place, draining=place not in serving) for place in places]

    def _port(self, ports: dict[str, int]) -> int | None:
        wanted = self._source.port
        if isinstance(wanted, int):
            # A headless Service need not declare any port.
            return wanted if wanted in ports.values() or not ports else None
        if wanted is None and len(ports) == 1:
            return next(iter(ports.values()))
        return ports.get(wanted or ("https" if self._source.tls else "http"))


def _read_endpoint(endpoint: dict[str, Any]) -> _Endpoint:
    conditions = endpoint.get("conditions") or {}
    return _Endpoint(
        # Any further addresses are the same pod's.
        str(ipaddress.ip_address(endpoint["addresses"][0])),
        (endpoint.get("targetRef") or {}).get("uid"),
        # The API has an unset `ready` mean true.
        ready=conditions.get("ready") is not False,
        terminating=conditions.get("terminating") is True,
    )
