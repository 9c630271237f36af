"""An engine that does what a test tells it to, and remembers what it was sent."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

EVENT = b'data: {"choices":[{"index":0,"text":" word"}]}\n\n'
DONE = b"data: [DONE]\n\n"


@dataclass
class Seen:
    """A request as the engine received it."""

    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def streams(self):
        return b'"stream": true' in self.body


async def open_stream(request):
    reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await reply.prepare(request)
    return reply


async def answer(request, seen):
    if not seen.streams:
        return web.json_response({"choices": [{"text": "ok"}]})
    reply = await open_stream(request)
    await reply.write(EVENT + DONE)
    return reply


def status(code, message="no"):
    """The behaviour of answering every request with an error."""

    async def behaviour(request, seen):
        return web.json_response({"error": {"message": message, "code": code}}, status=code)

    return behaviour


async def hang_up(request, seen):
    request.transport.abort()
    return web.Response()


class Hold:
    """Keeps requests running until `released` is set. With `first_event`, a stream gets one event at once."""

    def __init__(self, first_event=True):
        self.first_event = first_event
        self.released = asyncio.Event()

    async def __call__(self, request, seen):
        if not (seen.streams and self.first_event):
            await self.released.wait()
            return await answer(request, seen)
        reply = await open_stream(request)
        await reply.write(EVENT)
        await self.released.wait()
        await reply.write(DONE)
        return reply


class MockEngine:
    """A server that describes itself as vLLM does, and answers inference requests with `behaviour`.

    A test may set `pages` (what a path gives instead: text, a status or a handler) and `gauges` (further
    metrics). It may read `seen` (the inference requests), `counted` (those to `/tokenize`), `open` and
    `most_open` (requests running now, and at the peak) and `probes` (health checks so far).
    """

    def __init__(
        self, behaviour=answer, kv_tokens=1_000_000, context=32_768, models=("m",), key=None, tls=None
    ):
        self.behaviour, self.key, self.tls = behaviour, key, tls
        self.kv_tokens, self.context, self.models = kv_tokens, context, list(models)
        self.pages, self.gauges, self.seen, self.counted = {}, {}, [], []
        self.open = self.most_open = self.probes = self.port = 0
        self.started, self.idle_seconds = 1.0, 60

    async def start(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        options = {"keepalive_timeout": self.idle_seconds, "shutdown_timeout": 0.01, "access_log": None}
        self._runner = web.AppRunner(app, handler_cancellation=True, **options)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    def _page(self, path):
        cards = [
            {
                "id": name,
                "owned_by": "vllm",
                "max_model_len": self.context,
                "parent": self.models[0] if i else None,
            }
            for i, name in enumerate(self.models)
        ]
        metrics = [
            f"process_start_time_seconds {self.started}",
            f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{self.kv_tokens}"}} 1.0',
            *(f'vllm:{name}{{engine="0"}} {value}' for name, value in self.gauges.items()),
        ]
        usual = {
            "/health": "",
            "/v1/models": json.dumps({"data": cards}),
            "/metrics": "\n".join(metrics) + "\n",
        }
        return (usual | self.pages).get(path, 404 if "/v1/responses/" not in path else None)

    async def _handle(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        self.probes += request.path == "/health"
        page = self._page(request.path) if request.method == "GET" else self.pages.get(request.path)
        if callable(page):
            return await page(request)
        if page is not None:
            return web.Response(status=page) if isinstance(page, int) else web.Response(text=page)
        seen = Seen(
            request.method,
            request.path_qs,
            {k.lower(): v for k, v in request.headers.items()},
            await request.read(),
        )
        if request.path == "/tokenize":
            # A word is a token.
            self.counted.append(seen)
            text = seen.json.get("prompt") or " ".join(str(m["content"]) for m in seen.json["messages"])
            return web.json_response({"count": len(text.split())})
        self.seen.append(seen)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self.behaviour(request, seen)
        finally:
            self.open -= 1


def trickle(stop):
    """Streams an event every 5 ms until `stop` is set."""

    async def behaviour(request, seen):
        reply = await open_stream(request)
        while not stop.is_set():
            await reply.write(EVENT)
            await asyncio.sleep(0.005)
        await reply.write(DONE)
        return reply

    return behaviour
