"""A gateway on a real port, and ways to talk to it."""

import asyncio
import contextlib
import inspect
import json
import random
import socket
import time
from dataclasses import dataclass

import aiohttp
import kvgate
import uvicorn
from fastapi.middleware.cors import CORSMiddleware
from kvgate._web.server import running
from prometheus_client.parser import text_string_to_metric_families

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_WORDS = ["the", "harbour", "of", "winter", "and", "engine", "a", "report", "river", "was"]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def ids(count, seed=0):
    """A prompt whose tokens need no estimate."""
    return [seed, *range(count - 1)]


async def until(check, seconds=15):
    """Waits for something that must come. The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.01)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes
    cut: bool

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def backend(self):
        return self.headers["x-kvgate-backend"]


class Client:
    def __init__(self, url, session):
        self.url, self.session, self.port = url, session, int(url.rpartition(":")[2])
        self.headers = {}

    async def send(self, method, path, data=None, headers=None):
        headers = self.headers if headers is None else headers
        async with self.session.request(method, self.url + path, data=data, headers=headers) as reply:
            body, cut = bytearray(), False
            try:
                async for chunk in reply.content.iter_any():
                    body += chunk
            except aiohttp.ClientPayloadError:
                cut = True
            return Reply(reply.status, reply.headers, bytes(body), cut)

    async def get(self, path, headers=None):
        return await self.send("GET", path, headers=headers)

    async def post(self, path=COMPLETIONS, headers=None, **fields):
        return await self.send("POST", path, body_of(**fields), headers)

    def spawn(self, path=COMPLETIONS, headers=None, **fields):
        return asyncio.create_task(self.post(path, headers, **fields))

    async def dial(self, data=b"", **fields):
        """A bare connection with a request on it, for a test that hangs up or stops reading."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        body = body_of(**fields)
        writer.write(data or head(len(body)) + body)
        await writer.drain()
        return reader, writer

    async def state(self):
        return (await self.get("/admin/backends")).json

    async def backend(self, engine):
        return next(b for b in (await self.state())["backends"] if b["url"] == engine.url)

    async def total(self, field):
        return sum(backend.get(field, 0) for backend in (await self.state())["backends"])

    async def until_backend(self, engine, /, **expected):
        async def matches():
            backend = await self.backend(engine)
            return expected.items() <= backend.items() and backend

        return await until(matches)

    async def until_queued(self, count):
        async def matches():
            return (await self.state())["queued_requests"] == count

        await until(matches)

    async def until_idle(self):
        async def is_idle():
            held = await self.total("in_flight_requests"), await self.total("in_flight_tokens")
            return (
                held == (0, 0)
                and await self.metric("open_requests") == await self.metric("queued_bytes") == 0
            )

        await until(is_idle)

    async def samples(self):
        text = (await self.get("/metrics")).body.decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of its samples, or `None` if there are none."""
        samples = await self.samples()
        found = [
            s.value for s in samples if s.name == f"kvgate_{name}" and labels.items() <= s.labels.items()
        ]
        return sum(found) if found else None


def body_of(**fields):
    usual = {"model": "m", "max_tokens": 16} | (
        {} if {"messages", "input", "text"} & fields.keys() else {"prompt": "hi"}
    )
    return json.dumps({name: value for name, value in (usual | fields).items() if value is not None}).encode()


def head(length, more=""):
    return f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n{more}\r\n".encode()


@contextlib.asynccontextmanager
async def connected(url, tls=True):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls)) as session:
        yield Client(url, session)


@contextlib.asynccontextmanager
async def under_rust(settings):
    async with running(settings) as (_, front):
        yield front.port


@contextlib.asynccontextmanager
async def under_uvicorn(settings):
    app = kvgate.create_app(settings)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=0, backlog=4096)
    server = uvicorn.Server(config)
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or serving.done())
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving
