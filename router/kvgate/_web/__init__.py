"""The HTTP side in Python: the FastAPI app, its keys, /admin, /metrics, and the server that runs it."""
