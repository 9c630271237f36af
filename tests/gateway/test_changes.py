"""Backends and settings change under traffic, and no request is lost."""

import asyncio
import contextlib
import json

import httpx
import kvgate
import pytest
from fastapi import FastAPI

from tests.gateway.harness import until, words
from tests.gateway.mock_engine import DONE, Hold

ADMIN = {"authorization": "Bearer admin"}


@contextlib.asynccontextmanager
async def traffic(client):
    statuses, stop = [], asyncio.Event()

    async def user(number):
        while not stop.is_set():
            statuses.append((await client.post(prompt=words(20, number + len(statuses)))).status)

    users = [asyncio.create_task(user(number)) for number in range(4)]
    yield
    stop.set()
    await asyncio.gather(*users)
    assert set(statuses) == {200}


async def test_changes_need_the_admin_key_and_are_off_without_one(gateway, engine):
    mock = await engine()
    off, on = await gateway(mock), await gateway(mock, admin_key="admin", api_key="client")
    for method, path in [
        ("POST", "backends"),
        ("DELETE", "backends"),
        ("POST", "backends/drain"),
        ("POST", "reload"),
    ]:
        path = f"/admin/{path}?url={mock.url}"
        assert (await off.send(method, path, headers=ADMIN)).status == 403
        assert (await on.send(method, path, headers={"authorization": "Bearer client"})).status == 401
    assert (await on.post(headers=ADMIN)).status == 401
    assert (
        (await on.send("POST", "/admin/backends", b'{"ulr": "a"}', ADMIN)).error["message"].endswith("`url`?")
    )
    assert (await on.send("DELETE", "/admin/backends?url=other:1", headers=ADMIN)).status == 404


async def test_a_backend_is_added_drained_and_removed(gateway, engine):
    """Row 36."""
    old, new = await engine(), await engine()
    client = await gateway(old, admin_key="admin")
    quick, old.behaviour = old.behaviour, (hold := Hold())
    stream = client.spawn(stream=True)
    await until(lambda: old.open)
    old.behaviour = quick
    async with traffic(client):
        await client.send(
            "POST", "/admin/backends", json.dumps({"url": new.url + "/v1", "kv_tokens": 9000}), ADMIN
        )
        await until(lambda: new.seen)
        await client.send("POST", "/admin/backends/drain", json.dumps({"url": old.url}), ADMIN)
        await client.until_backend(old, draining=True, in_flight_requests=1, problem=None)
        had, enough = len(old.seen), len(new.seen) + 100
        await until(lambda: len(new.seen) > enough)
        assert len(old.seen) == had
        listing = await client.send("DELETE", f"/admin/backends?url={old.url}", headers=ADMIN)
        assert [(b["url"], b["kv_budget_tokens"]) for b in listing.json["backends"]] == [(new.url, 9000)]
    hold.released.set()
    assert (await stream).body.endswith(DONE)


async def test_a_reload_swaps_every_backend_and_the_mode(gateway, engine, tmp_path):
    old, new = await engine(), await engine()
    (path := tmp_path / "c.yaml").write_text(f"backends: [{old.url}]\nadmission: observe")
    client = await gateway(config=path, admin_key="admin")
    async with traffic(client):
        await until(lambda: old.seen)
        path.write_text(f"backends: [{new.url}]\nmax_running: 1")
        assert (await client.send("POST", "/admin/reload", headers=ADMIN)).status == 200
        await until(lambda: len(new.seen) > 50)
    new.behaviour = Hold()
    held = [client.spawn() for _ in range(3)]
    await client.until_queued(2)
    for request in held:
        request.cancel()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("polcy: x", "`policy`"),
        ("", "no backend"),
        ("backends: [a]\nhost: b", "restart"),
        ("backends: [a]\napi_key: new\nbackend_ca: none.pem", "none.pem"),
    ],
)
async def test_a_bad_reload_keeps_the_old_settings_and_says_why(served, engine, tmp_path, text, cause):
    mock = await engine()
    (path := tmp_path / "c.yaml").write_text(f"backends: [{mock.url}]\napi_key: client")
    client = await served(config=path, admin_key="admin")
    path.write_text(text)
    assert cause in (await client.send("POST", "/admin/reload", headers=ADMIN)).error["message"]
    assert await client.metric("reload_failed") == 1
    assert [(await client.post(headers=h)).status for h in ({}, {"x-api-key": "client"})] == [401, 200]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no API key"), ("admin_key: admin", "no API key"), ("api_key: client", "no admin key")],
)
async def test_a_half_written_file_takes_no_key_away(served, engine, tmp_path, text, cause):
    (path := tmp_path / "c.yaml").write_text("admin_key: admin\napi_key: client")
    client = await served(config=path, backends=[(await engine()).url])
    path.write_text(text)
    assert cause in (await client.send("POST", "/admin/reload", headers=ADMIN)).error["message"]
    assert [(await client.post(headers=h)).status for h in ({}, {"x-api-key": "client"})] == [401, 200]


async def test_the_app_works_mounted_in_another_and_with_no_lifespan(engine):
    mock, outer = await engine(), FastAPI()
    outer.mount("/llm", inner := kvgate.create_app(kvgate.Settings(backends=[mock.url])))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://test") as http:
        assert (await http.post("/llm/v1/completions", json={"model": "m"})).status_code == 200
        assert "/v1/chat/completions" in (await http.get("/llm/openapi.json")).json()["paths"]
    assert mock.seen[0].path == "/v1/completions"
    async with inner.router.lifespan_context(inner):
        pass
