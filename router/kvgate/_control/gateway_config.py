"""The settings, in the shapes that the Rust side takes."""

import resource
from typing import Any

from kvgate._config.settings import DEFAULT_TENANT, Settings

#: Descriptors kept for probes, scrapes, counts and refusals.
_SPARE_FILES = 512


def scheduler_config(settings: Settings) -> dict[str, Any]:
    names = {"policy", "admission", "queue_size", "queue_bytes", "queue_timeout", "token_gap_target"}
    targets = {
        "default": settings.ttft_target,
        "models": settings.ttft_target_by_model,
        "classes": settings.ttft_target_by_priority,
    }
    return settings.model_dump(include=names) | {"ttft_targets": targets}


def gateway_config(settings: Settings) -> dict[str, Any]:
    names = {"max_body_size", "isolate_tenants", "fit_max_tokens", "routes", "access_log"}
    names |= {"connect_timeout", "first_byte_timeout", "stall_timeout", "client_timeout"}
    tenants: list[dict[str, Any]] = [
        {"name": t.name, "keys": t.api_keys, "priority": t.priority, "share": t.share, "delegates": False}
        for t in settings.tenants
    ]
    if settings.api_key is not None:
        only = {"name": DEFAULT_TENANT, "keys": [settings.api_key], "priority": "normal", "share": 1}
        tenants.append(only | {"delegates": not tenants})
    return settings.model_dump(include=names) | {
        "scheduler": scheduler_config(settings),
        "max_connections": connection_limit(settings),
        "tenants": [t | {"keys": [key.get_secret_value() for key in t["keys"]]} for t in tenants],
        "tls": settings.tls_cert and (str(settings.tls_cert), str(settings.tls_key)),
    }


def connection_limit(settings: Settings) -> int:
    """Each connection may need a second one, to a replica, and both must fit in the limit on open files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return settings.max_connections
    return min(settings.max_connections, max(files - _SPARE_FILES, files // 2) // 2)
