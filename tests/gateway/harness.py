"""Starts a gateway on a real port, and gives the tests a client, prompts and ways to wait."""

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
    """A text prompt. The mock engine counts one token for each word."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def ids(count, seed=0):
    """A prompt of token ids, whose length needs no estimate. Different seeds have no common prefix."""
    return [seed, *range(count - 1)]


async def until(check, seconds=15):
    """Waits until `check`, sync or async, is true. The time limit only serves to end a test that fails."""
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
    #: Whether the connection broke before the body was complete.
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
    """Talks to one gateway. `headers` go with every request that is given none of its own."""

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
        """Waits until the gateway has no request left, and nothing is charged on any backend."""

        async def is_idle():
            in_flight = await self.total("in_flight_requests"), await self.total("in_flight_tokens")
            return (
                in_flight == (0, 0)
                and await self.metric("open_requests") == await self.metric("queued_bytes") == 0
            )

        await until(is_idle)

    async def samples(self):
        text = (await self.get("/metrics")).body.decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels, or `None` if there are none."""
        samples = await self.samples()
        found = [
            s.value for s in samples if s.name == f"kvgate_{name}" and labels.items() <= s.labels.items()
        ]
        return sum(found) if found else None


def body_of(**fields):
    """A short completion request with these fields changed. `None` leaves a field out."""
    usual = {"model": "m", "max_tokens": 16} | (
        {} if {"messages", "input", "text"} & fields.keys() else {"prompt": "hi"}
    )
    return json.dumps({name: value for name, value in (usual | fields).items() if value is not None}).encode()


def head(length, more=""):
    """The request line and headers of a completion whose body has `length` bytes."""
    return f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n{more}\r\n".encode()


@contextlib.asynccontextmanager
async def connected(url, tls=True):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls)) as session:
        yield Client(url, session)


@contextlib.asynccontextmanager
async def under_rust(settings):
    """Runs a gateway as `kvgate serve` does, and gives its port."""
    async with running(settings) as (_, listener):
        yield listener.port


@contextlib.asynccontextmanager
async def under_uvicorn(settings):
    """Runs `create_app()` behind a middleware, as a user's own server might, and gives its port."""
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


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@contextlib.asynccontextmanager
async def traffic(client):
    """Four users send requests for as long as the block lasts, and every one must succeed."""
    statuses, stop = [], asyncio.Event()

    async def user(number):
        while not stop.is_set():
            statuses.append((await client.post(prompt=words(20, number + len(statuses)))).status)

    users = [asyncio.create_task(user(number)) for number in range(4)]
    yield
    stop.set()
    await asyncio.gather(*users)
    assert set(statuses) == {200}


async def until_metric(clients, name, check):
    """Waits until `check` is true of a metric on every one of these gateways."""

    async def is_true_on_all():
        return all([check(await client.metric(name)) for client in clients])

    await until(is_true_on_all)
