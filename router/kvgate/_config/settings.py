"""Every setting, declared once. One with a description is also a flag."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    PrivateAttr,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, InitSettingsSource, NoDecode, PydanticBaseSettingsSource

from kvgate._config.file import read_config
from kvgate._discovery import check_source
from kvgate._support.values import (
    Count,
    Key,
    Seconds,
    Url,
    check_state_url,
    parse_choice,
    parse_count,
    unknown,
)

Priority = Annotated[Literal["high", "normal", "low"], BeforeValidator(parse_choice)]
#: The tenant of `api_key`.
DEFAULT_TENANT = "default"
_FILES = ("tls_cert", "tls_key", "backend_ca")
_OWN_ROUTES = re.compile(r"/(health|ready|metrics|docs|openapi\.json|admin(/.*)?|v1/models(/.*)?)")


def _listed(value: Any) -> Any:
    """Takes one entry or several: in a list, as JSON, or with commas or spaces between them."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["{\]]', value):
        value = json.loads(value)
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else filter(None, [value]):
        entries += entry.replace(",", " ").split() if isinstance(entry, str) else [entry]
    return entries


def _check_route(path: str) -> str:
    if not re.fullmatch(r"(/[\w~:@-][\w.~:@-]*)+/?", path, re.ASCII):
        raise ValueError("expected a whole path, such as /v1/audio/transcriptions")
    if _OWN_ROUTES.fullmatch(path):
        raise ValueError(f"{path} is the gateway's own")
    return path


def _check_namespace(name: str) -> str:
    # As a pydantic `pattern`, this takes 10 MB to compile, and the process keeps them.
    if not re.fullmatch(r"[\w.-]{1,100}", name):
        raise ValueError("expected up to 100 letters, digits, dots, dashes and underscores")
    return name


def _repeated(values: Iterable[str]) -> str | None:
    return next((value for value, times in Counter(values).items() if times > 1), None)


# An error must not repeat its input, which may be a key.
class _Section(BaseModel, frozen=True, hide_input_in_errors=True):
    @model_validator(mode="before")
    @classmethod
    def _name_misspellings(cls, values: Any) -> Any:
        if isinstance(values, str) and "url" in cls.model_fields:
            return {"url": values}
        if not isinstance(values, dict):
            return values
        named = {str(name).replace("-", "_"): value for name, value in values.items()}
        for name in named:
            if name not in cls.model_fields:
                raise ValueError(unknown("setting", name, cls.model_fields))
        return named


class Backend(_Section):
    """One engine. What is set here outranks both the engine's own word and the setting for all backends."""

    url: Url
    api_key: Key | None = None
    kv_tokens: Count | None = None
    max_running: Count | None = None


class Tenant(_Section):
    name: str = Field(min_length=1, max_length=200)
    api_keys: Annotated[list[Key], BeforeValidator(_listed)] = Field(min_length=1)
    priority: Priority = "normal"
    share: float = Field(1, ge=0.001, le=1000)


class Settings(_Section, BaseSettings, env_prefix="KVGATE_", env_ignore_empty=True):
    """The gateway's settings: from arguments, then `KVGATE_*` variables, then the file named by `config`."""

    config: Path | None = Field(None, description="a YAML file of these settings")
    backends: Annotated[list[Backend], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="a replica's URL; repeat it for each"
    )
    discover: Annotated[
        list[Annotated[str, AfterValidator(check_source)]], NoDecode, BeforeValidator(_listed)
    ] = Field(
        [], description="find replicas at k8s://NAMESPACE/SERVICE or dns://NAME:PORT; repeat it for each"
    )
    state_url: Annotated[SecretStr, AfterValidator(check_state_url)] | None = Field(
        None, description="share budgets with other gateways through this Valkey or Redis"
    )
    state_namespace: Annotated[str, AfterValidator(_check_namespace)] = Field(
        "default", description="keeps fleets in one store apart"
    )
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8080, ge=0, le=65_535, description="the port to listen on")

    policy: Annotated[Literal["prefix", "round_robin", "least_load"], BeforeValidator(parse_choice)] = Field(
        "prefix", description="how a replica is chosen"
    )
    admission: Annotated[Literal["predictive", "strict", "observe", "off"], BeforeValidator(parse_choice)] = (
        Field(
            "predictive",
            description="reserve the expected output (predictive) or the most (strict); or hold nothing "
            "back (off), and count what would have been (observe)",
        )
    )
    kv_tokens: Count | None = Field(None, description="each replica's KV budget, in place of what it reports")
    max_running: Count | None = Field(
        None, description="the sequences that each replica may run at once, in place of what it reports"
    )
    ttft_target: Seconds | None = Field(
        None, description="under overload, refuse early what cannot have its first token within this time"
    )
    ttft_target_by_model: dict[str, Seconds] = {}
    ttft_target_by_priority: dict[Priority, Seconds] = {}
    token_gap_target: Seconds = Field(
        0.06, description="the mean time between tokens to keep for requests that have a first-token target"
    )
    fit_max_tokens: bool = Field(
        False, description="lower max_tokens where the engine would refuse the request"
    )

    api_key: Key | None = Field(None, description="the key that clients must send")
    admin_key: Key | None = Field(
        None, description="the key for changes through /admin, which are off without it"
    )
    backend_api_key: Key | None = Field(None, description="the key to send to the replicas")
    tenants: list[Tenant] = []
    isolate_tenants: bool = Field(False, description="give each tenant a cache salt of its own")
    tls_cert: Path | None = Field(None, description="serve HTTPS with this PEM certificate chain")
    tls_key: Path | None = Field(None, description="its private key")
    backend_ca: Path | None = Field(None, description="the PEM roots to trust for https:// replicas")
    routes: Annotated[
        list[Annotated[str, AfterValidator(_check_route)]], NoDecode, BeforeValidator(_listed)
    ] = Field([], description="a further path to proxy; repeat it for each")
    access_log: bool = Field(False, description="write a line of JSON for each request to standard output")

    queue_size: Annotated[int, BeforeValidator(parse_count)] = Field(
        10_000, ge=0, lt=2**32, description="the requests that may wait for room"
    )
    queue_bytes: ByteSize = Field(ByteSize(2 << 30), gt=0, le=1 << 50, description="their bodies together")
    max_body_size: ByteSize = Field(
        ByteSize(128 << 20), gt=0, le=1 << 30, description="the largest request body"
    )
    max_connections: Count = Field(50_000, description="open connections from clients")
    queue_timeout: Seconds = Field(1800, description="how long a request may wait for room")
    connect_timeout: Seconds = Field(5, description="for a connection to a replica")
    first_byte_timeout: Seconds = Field(
        300,
        description="for a reply to begin, beyond the time for its prefill and, if not streamed, its output",
    )
    stall_timeout: Seconds = Field(120, description="for the next part of a reply")
    client_timeout: Seconds = Field(
        90, description="for a client to send a request, or to read more of a reply"
    )
    shutdown_timeout: Seconds = Field(600, description="for open requests to finish after SIGTERM")

    _given: dict[str, Any] = PrivateAttr({})

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self._given = values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if url := _repeated(backend.url for backend in self.backends):
            raise ValueError(f"the backend {url} is listed twice")
        names = [tenant.name for tenant in self.tenants] + [DEFAULT_TENANT] * (self.api_key is not None)
        if name := _repeated(names):
            raise ValueError(f"two tenants are named `{name}` (api_key's is `{DEFAULT_TENANT}`)")
        if _repeated(key.get_secret_value() for key in [*client_keys(self), self.admin_key] if key):
            raise ValueError("one key is given twice among api_key, admin_key and the tenants")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        variables = env_settings()
        # Kubernetes sets KVGATE_PORT=tcp://... in every pod beside a Service named kvgate.
        if str(variables.get("port")).startswith("tcp://"):
            del variables["port"]
        path = init_settings().get("config") or variables.get("config")
        from_file = read_config(Path(path)) if path else {}
        for name in _FILES:
            if path and isinstance(from_file.get(name), str):
                from_file[name] = Path(path).expanduser().parent / Path(from_file[name]).expanduser()
        return init_settings, *(InitSettingsSource(settings_cls, values) for values in (variables, from_file))


def client_keys(settings: Settings) -> list[Key]:
    return [key for tenant in settings.tenants for key in tenant.api_keys] + list(
        filter(None, [settings.api_key])
    )


def arguments(settings: Settings) -> dict[str, Any]:
    """What they were made from, and so what makes them again once the config file has changed."""
    return settings._given
