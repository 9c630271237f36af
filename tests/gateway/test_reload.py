"""A reload applies all of the new settings or none of them, and no request is lost."""

import pytest

from tests.gateway.harness import bearer, traffic, until
from tests.gateway.mock_engine import Hold

ADMIN = bearer("admin")


async def test_a_reload_replaces_every_backend_and_the_admission_mode(gateway, engine, tmp_path):
    old, new = await engine(), await engine()
    (path := tmp_path / "c.yaml").write_text(f"backends: [{old.url}]\nadmission: observe")
    client = await gateway(config=path, admin_key="admin")
    async with traffic(client):
        await until(lambda: old.seen)
        path.write_text(f"backends: [{new.url}]\nmax_running: 1")
        assert (await client.send("POST", "/admin/reload", headers=ADMIN)).status == 200
        await until(lambda: len(new.seen) > 50)
    new.behaviour = Hold()
    requests = [client.spawn() for _ in range(3)]
    await client.until_queued(2)
    for request in requests:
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
