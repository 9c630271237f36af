"""`kvgate serve` as a process: its signals and its access log."""

import asyncio
import json
import signal

from tests.gateway.harness import until
from tests.gateway.mock_engine import DONE, Hold


async def test_on_sigterm_readiness_fails_liveness_holds_and_streams_finish(serve, engine):
    mock = await engine(hold := Hold())
    process, client, _ = await serve("--backend", mock.url, "--max-running", "1")
    requests = [client.spawn(stream=True) for _ in range(2)]
    await client.until_queued(1)
    process.send_signal(signal.SIGTERM)

    async def is_unready():
        return (await client.get("/ready")).status == 503

    await until(is_unready)
    assert (await client.get("/health")).status == 200
    requests.append(client.spawn(stream=True))
    await client.until_queued(2)
    hold.released.set()
    assert all(reply.body.endswith(DONE) and not reply.cut for reply in await asyncio.gather(*requests))
    assert await process.wait() == 0


async def test_a_stream_that_outlasts_the_shutdown_is_cut(serve, engine):
    mock = await engine(Hold())
    process, client, _ = await serve("--backend", mock.url, "--shutdown-timeout", "300ms")
    stream = client.spawn(stream=True)
    await until(lambda: mock.open)
    process.terminate()
    assert (await stream).cut


async def test_sighup_reloads(serve, engine, tmp_path):
    mock = await engine()
    (path := tmp_path / "c.yaml").write_text(f"backends: {mock.url}")
    process, client, _ = await serve("--config", path)
    path.write_text(f"backends: {mock.url}\nkv_tokens: 777")
    process.send_signal(signal.SIGHUP)
    await client.until_backend(mock, kv_budget_tokens=777)


async def test_the_access_log_says_why_and_holds_no_prompt_or_key(serve, engine):
    mocks = [await engine() for _ in range(2)]
    flags = ["--access-log", "--api-key", "hush", "--policy", "cache_aware"]
    process, client, log = await serve("--worker-urls", *(mock.url for mock in mocks), *flags)
    assert "use --backend-api-key" in log
    headers = {"x-api-key": "hush", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    replies = [
        await client.post("/v1/completions?q=hush", headers, prompt="hush " * 200, stream=True) for _ in mocks
    ]
    await client.post()
    text = b"".join([await process.stdout.readline() for _ in range(3)])
    first, second, refused = map(json.loads, text.splitlines())
    assert (first["reason"], second["reason"], refused["error"]) == ("load", "prefix", "invalid_api_key")
    assert (second["backend"], second["request_id"]) == (
        replies[1].backend,
        replies[1].headers["x-request-id"],
    )
    assert (second["result"], second["trace_id"], second["matched_tokens"] > 100) == (
        "completed",
        "a" * 32,
        True,
    )
    assert b"hush" not in text
