"""The keys of the routes that Python serves, and their errors."""

import hmac
from collections.abc import Iterable

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import SecretStr

from kvgate._config.settings import Settings, client_keys


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def response(self) -> Response:
        kinds = {401: "authentication_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return JSONResponse(
            {"error": error}, self.status, {"www-authenticate": "Bearer"} if self.status == 401 else {}
        )


def check_client(request: Request, settings: Settings) -> None:
    keys = client_keys(settings)
    if keys and not _has_key(request, filter(None, [*keys, settings.admin_key])):
        raise ApiError(401, "invalid_api_key", "Send a valid API key: `Authorization: Bearer KEY`.")


def check_admin(request: Request, settings: Settings) -> None:
    if settings.admin_key is None:
        raise ApiError(403, "admin_disabled", "Changes through /admin are off. Start with --admin-key.")
    if not _has_key(request, [settings.admin_key]):
        raise ApiError(401, "invalid_api_key", "Send the admin key: `Authorization: Bearer KEY`.")


def _has_key(request: Request, keys: Iterable[SecretStr]) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return any(
        hmac.compare_digest(text.strip().encode(), key.get_secret_value().encode())
        for key in keys
        for text in given
    )
