"""Replicas are added, drained and removed through `/admin`, and no request is lost."""

import json

from tests.gateway.harness import bearer, traffic, until
from tests.gateway.mock_engine import DONE, Hold

ADMIN = bearer("admin")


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
