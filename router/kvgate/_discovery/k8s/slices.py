"""Turns a Service's EndpointSlices into a list of replicas."""

import ipaddress
from dataclasses import dataclass
from typing import Any

from kvgate._discovery.source import Outage, Source, Unavailable, Update

#: The most slices and endpoints that are kept, together. It is several times the replicas that a gateway
#: can serve, even if each has both an IPv4 and an IPv6 address.
MAX_ENTRIES = 32_768


@dataclass(frozen=True, slots=True)
class _Endpoint:
    address: str
    pod_uid: str | None
    ready: bool
    terminating: bool


@dataclass(frozen=True, slots=True)
class _Slice:
    #: `IPv4` or `IPv6`.
    family: str
    #: TCP ports, by name. A Service's only port may have the empty name.
    ports: dict[str, int]
    endpoints: list[_Endpoint]


class Slices:
    """The present EndpointSlices of one Service. `put` and `drop` take a slice as JSON."""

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
        slices = [part for part in self._in_one_family() if part.endpoints]
        listed = [
            (endpoint, port)
            for part in slices
            if (port := self._port(part.ports))
            for endpoint in part.endpoints
        ]
        if slices and not listed:
            return _no_such_port(slices)
        # A pod that moves between slices is in both for a while, and one copy may be stale. Termination is
        # never undone, so a copy that says so is the newer. A new pod at the same address is not affected.
        terminating = {(endpoint.address, endpoint.pod_uid) for endpoint, _ in listed if endpoint.terminating}
        serving = {
            (endpoint.address, port)
            for endpoint, port in listed
            if endpoint.ready and (endpoint.address, endpoint.pod_uid) not in terminating
        }
        return [
            self._source.found(host, port, draining=(host, port) not in serving)
            for host, port in sorted({(endpoint.address, port) for endpoint, port in listed})
        ]

    def _in_one_family(self) -> list[_Slice]:
        """A dual-stack Service lists each pod under both IPv4 and IPv6.

        The choice is made for the whole Service, so that a pod keeps its URL whichever of its slices comes
        first, and every gateway knows it by the same one.
        """
        ipv4 = [part for part in self._slices.values() if part.family == "IPv4"]
        return ipv4 or list(self._slices.values())

    def _port(self, ports: dict[str, int]) -> int | None:
        """The one of a slice's ports that the source means, if it has that one."""
        wanted = self._source.port
        if isinstance(wanted, int):
            # A headless Service need not declare any port.
            return wanted if wanted in ports.values() or not ports else None
        if wanted is None and len(ports) == 1:
            return next(iter(ports.values()))
        return ports.get(wanted or ("https" if self._source.tls else "http"))


def _no_such_port(slices: list[_Slice]) -> Outage:
    ports = {f"{name} {number}".strip() for part in slices for name, number in part.ports.items()}
    offered = ", ".join(sorted(ports)) or "none"
    return Outage(f"end the source with :PORT, by name or number, for one of the pods' TCP ports ({offered})")


def _read_endpoint(endpoint: dict[str, Any]) -> _Endpoint:
    conditions = endpoint.get("conditions") or {}
    return _Endpoint(
        # Any further addresses are the same pod's.
        str(ipaddress.ip_address(endpoint["addresses"][0])),
        (endpoint.get("targetRef") or {}).get("uid"),
        # In the API, an unset `ready` means true.
        ready=conditions.get("ready") is not False,
        terminating=conditions.get("terminating") is True,
    )
