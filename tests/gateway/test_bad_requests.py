"""A request that the gateway cannot forward gets an error that names the cause."""

import pytest

from tests.gateway.harness import CHAT, COMPLETIONS


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_is_refused_and_not_forwarded(gateway, engine, chunked):
    mock = await engine()
    client = await gateway(mock, max_body_size="100kB")

    async def chunks(body):
        for start in range(0, len(body), 8192):
            yield body[start : start + 8192]

    for size, expected in [(100_000, 200), (100_001, 413), (500_000, 413)]:
        body = b'{"model": "m"}'.ljust(size)
        reply = await client.send("POST", COMPLETIONS, chunks(body) if chunked else body)
        assert reply.status == expected
    assert "100000 bytes" in reply.error["message"]
    assert len(mock.seen) == 1


@pytest.mark.parametrize(
    ("method", "path", "body", "expected", "code", "cause"),
    [
        ("POST", CHAT, b"", 400, "invalid_body", "empty"),
        ("POST", CHAT, b'{"model": "m",', 400, "invalid_body", "not valid JSON"),
        ("POST", CHAT, b'{"a": "\xff"}', 400, "invalid_body", "not valid JSON"),
        ("POST", CHAT, b"[1]", 400, "invalid_body", "JSON object"),
        ("POST", CHAT, b'{"a":' + b"[" * 100_000, 400, "invalid_body", "nested more than 128"),
        ("POST", CHAT, b'{"model": "other"}', 404, "model_not_found", "Models served: m"),
        ("GET", "/v1/models/other", None, 404, "model_not_found", "`other`"),
        ("GET", CHAT, None, 404, "unknown_route", "GET /v1/chat"),
        ("POST", "/reset_prefix_cache", b"{}", 404, "unknown_route", "/reset_prefix_cache"),
        ("POST", "/v1/responses/..%2F..%2Fsleep/cancel", b"{}", 404, "unknown_route", "no route"),
        ("POST", "/health", b"{}", 405, "unknown_route", "POST /health"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_gateways_own_errors_name_their_cause(
    gateway, engine, method, path, body, expected, code, cause
):
    mock = await engine()
    reply = await (await gateway(mock)).send(method, path, body)
    assert (reply.status, reply.error["code"], mock.seen) == (expected, code, [])
    assert reply.error.keys() == {"message", "type", "param", "code"}
    assert cause in reply.error["message"]
