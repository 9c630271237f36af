"""Follows a Kubernetes Service's pods. It is imported only when a `k8s://` source is used.

This package talks to the API server itself, without a Kubernetes client library. It needs one list and one
watch. Each library that was tried added 7 to 78 MiB of memory, and failed a case that works here:

- `kubernetes` 37 and `kubernetes_asyncio` 37 take the last `current-context` of several files, where kubectl
  takes the first. The former goes on without credentials when a plugin fails.
- `kr8s` 0.20 ignores `tokenFile`, and leaves a copy of the client's key on disk at each reload.
- `lightkube` 1.0 has no `tls-server-name` and no version 1 plugins, and never pauses between watches.
"""
