"""What only `create_app` offers. The `gateway` fixture runs the other tests under it too."""

import httpx
import kvgate
from fastapi import FastAPI


async def test_the_app_works_mounted_in_another_and_with_no_lifespan(engine):
    mock, outer = await engine(), FastAPI()
    outer.mount("/llm", inner := kvgate.create_app(kvgate.Settings(backends=[mock.url])))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://test") as http:
        assert (await http.post("/llm/v1/completions", json={"model": "m"})).status_code == 200
        assert "/v1/chat/completions" in (await http.get("/llm/openapi.json")).json()["paths"]
    assert mock.seen[0].path == "/v1/completions"
    async with inner.router.lifespan_context(inner):
        pass
