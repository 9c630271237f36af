"""Settings as people type them."""

from pathlib import Path

import pytest
from kvgate import Settings, create_app
from kvgate._config.flags import load_settings
from kvgate._config.reference import regenerated
from kvgate._core import proxied_routes
from kvgate._support.errors import UserError


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("host:8000", "http://host:8000"),
        (" http://Host:8000/v1/ ", "http://host:8000"),
        ("HTTPS://host/", "https://host"),
        ("http://[::1]:8000/v1", "http://[::1]:8000"),
        ("host/models/a/v1", "http://host/models/a"),
    ],
)
def test_a_url_may_be_spelt_as_clients_spell_it(typed, url):
    assert Settings(backends=[typed]).backends[0].url == url


@pytest.mark.parametrize(
    ("typed", "seconds"), [(2, 2), ("0.5", 0.5), ("500ms", 0.5), ("1m 30s", 90), ("2H", 7200)]
)
def test_a_duration_may_have_units(typed, seconds):
    assert Settings(ttft_target=typed).ttft_target == seconds


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    text = "backends:\r\n  - a:1\r\n  - {url: 'b:2', kv-tokens: '10,432'}\r\n"
    text += "admission: off\r\nqueue-timeout: 5m\r\n"
    (path := tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    settings = Settings(config=path)
    assert (settings.backends[1].kv_tokens, settings.admission, settings.queue_timeout) == (
        10_432,
        "off",
        300,
    )


def test_a_flag_overrides_a_variable_which_overrides_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "c.yaml").write_text("{queue_size: 1, kv_tokens: 1, max_running: 1, port: 1}")
    variables = {
        "CONFIG": path,
        "KV_TOKENS": 2,
        "MAX_RUNNING": 2,
        "BACKENDS": "a:1, b:2",
        "PORT": "tcp://10.0.0.1:80",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"KVGATE_{name}", str(value))
    settings = Settings(max_running=3)
    assert (settings.queue_size, settings.kv_tokens, settings.max_running, settings.port) == (1, 2, 3, 1)
    assert [backend.url for backend in settings.backends] == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_token: 5", "unknown setting `kv_token`; did you mean `kv_tokens`?"),
        (
            "backends: [a, {url: b, apikey: hush}]",
            "entry 2: unknown setting `apikey`; did you mean `api_key`?",
        ),
        ("port: 1\nport: 2", "line 2: `port` is set twice"),
        ("api_key: 'hush\nport: 1", "line 2"),
        ("api_key: hush hush", "api_key: a key must be"),
        ("api_key:\nport: 1", "`api_key` has no value"),
        ("api_key: hush\nadmin_key: hush", "given twice"),
        ("backends: ['http://me:hush@a']", "must not hold a password"),
        ("backends: [a:1, 'http://a:1/v1']", "listed twice"),
        ("backends: ['grpc://a']", "expected a URL"),
        ("ttft_target: soon", "ttft_target: expected a duration"),
        ("ttft_target: .nan", "ttft_target"),
        ("routes: [/admin/backends]", "the gateway's own"),
        ("routes: [/v1/../sleep]", "expected a whole path"),
        ("tls_cert: a.pem", "go together"),
        ("version: 2", "has version 2"),
        ("- a", "`name: value` pairs"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_repeated(tmp_path, text, message):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError) as raised:
        load_settings({"config": path})
    assert message in str(raised.value)
    assert "hush" not in str(raised.value)


def test_no_route_of_the_gateways_own_can_be_listed_for_proxying():
    proxied = {route["path"] for route in proxied_routes()}
    own = create_app(Settings()).openapi()["paths"].keys() - proxied
    for path in (*own, "/docs", "/openapi.json"):
        with pytest.raises(UserError, match="the gateway's own"):
            load_settings({"routes": [path.format(name="m")]})


def test_the_settings_reference_is_up_to_date():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert page == regenerated(page), "run: python -m kvgate._config.reference docs/settings.md"
