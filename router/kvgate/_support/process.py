"""Helpers for a process that listens on a port."""

import contextlib
import resource

#: macOS reports its hard limit on open files as unlimited, but refuses a soft limit above this.
_MACOS_MAX_OPEN_FILES = 10_240


def raise_file_limit() -> None:
    """Raises the limit on open files as far as it goes. It is usually 1,024, and a stream takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, _MACOS_MAX_OPEN_FILES):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def address(host: str, port: int, tls: bool = False) -> str:
    """The base URL of a host and port. An IPv6 address is put in brackets."""
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
