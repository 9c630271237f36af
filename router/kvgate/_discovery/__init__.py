"""Finds replicas by DNS or through Kubernetes, for `--discover`."""

from kvgate._discovery.following import follow
from kvgate._discovery.source import Found, check_source

__all__ = ["Found", "check_source", "follow"]
