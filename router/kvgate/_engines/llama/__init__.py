"""llama-server, the HTTP server of llama.cpp."""

#: What `/admin/backends` and doctor's profiles call this engine.
NAME = "llama-server"
