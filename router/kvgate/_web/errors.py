"""The errors of the routes that Python serves. They have the same shape and codes as the relay's."""

from http import HTTPStatus

from fastapi import Response
from fastapi.responses import JSONResponse

from kvgate._core import error_codes
from kvgate._core_types.declarations import ErrorRow

_ADMIN_ERRORS: list[ErrorRow] = [
    {"code": "admin_disabled", "status": HTTPStatus.FORBIDDEN, "type": "invalid_request_error"},
    {"code": "backend_not_found", "status": HTTPStatus.NOT_FOUND, "type": "invalid_request_error"},
    {"code": "invalid_settings", "status": HTTPStatus.BAD_REQUEST, "type": "invalid_request_error"},
]
#: Every error that the gateway can answer with, by code: the relay's, and those that only `/admin` has.
ERRORS = {row["code"]: row for row in (*error_codes(), *_ADMIN_ERRORS)}
#: A client's own words are repeated in a message only up to this length.
MAX_QUOTED_CHARS = 200


class ApiError(Exception):
    """Raised in a route to answer with one of `ERRORS`. `status` replaces the code's usual one."""

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self._row = ERRORS[code]
        self._status = status or self._row["status"]

    def response(self) -> Response:
        error = {"message": str(self), "type": self._row["type"], "param": None, "code": self._row["code"]}
        headers = {"www-authenticate": "Bearer"} if self._status == HTTPStatus.UNAUTHORIZED else {}
        return JSONResponse({"error": error}, int(self._status), headers)
