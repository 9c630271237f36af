"""The `/admin` routes."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from kvgate._config.flags import describe_errors
from kvgate._config.settings import Backend
from kvgate._control.fleet import Fleet
from kvgate._support.errors import UserError
from kvgate._web.auth import ApiError, check_admin, check_client
from kvgate._web.lifecycle import Service

_BODY_LIMIT = 64 * 1024
_BODY_SECONDS = 10
_BACKEND_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": Backend.model_json_schema()}},
    }
}


def admin_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/admin")

    async def as_admin(request: Request) -> Fleet:
        fleet = await service.fleet()
        check_admin(request, fleet.settings)
        return fleet

    @router.get("/backends", summary="Each backend's health, capacity and load")
    async def backends(request: Request) -> Response:
        fleet = await service.fleet()
        check_client(request, fleet.settings)
        return _listing(fleet)

    @router.post("/backends", summary="Add a backend, or end its draining", openapi_extra=_BACKEND_BODY)
    async def add(request: Request) -> Response:
        fleet = await as_admin(request)
        try:
            await fleet.add(await _read_backend(request))
        except UserError as error:
            raise ApiError(400, "invalid_body", str(error)) from None
        return _listing(fleet)

    @router.post("/backends/drain", summary="Give a backend no new requests", openapi_extra=_BACKEND_BODY)
    async def drain(request: Request) -> Response:
        fleet = await as_admin(request)
        fleet.drain(_known(fleet, await _read_backend(request)))
        return _listing(fleet)

    @router.delete("/backends", summary="Remove a backend; its requests finish", openapi_extra=_BACKEND_BODY)
    async def remove(request: Request) -> Response:
        fleet = await as_admin(request)
        await fleet.remove(_known(fleet, await _read_backend(request)))
        return _listing(fleet)

    @router.post("/reload", summary="Read the config file again")
    async def reload(request: Request) -> Response:
        fleet = await as_admin(request)
        try:
            await service.reload()
        except UserError as error:
            raise ApiError(400, "invalid_settings", f"The settings stay as they were: {error}") from None
        return _listing(fleet)

    return router


def _listing(fleet: Fleet) -> Response:
    state = fleet.state()
    backends = [backend.as_json() for backend in state.backends]
    return JSONResponse({"queued_requests": state.snapshot["queued_requests"], "backends": backends})


async def _read_backend(request: Request) -> Backend:
    """From the body, or from `?url=`. Not declared to FastAPI, which would read any body before the key."""
    body = b""
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > _BODY_LIMIT:
                    raise ApiError(413, "body_too_large", f"The request body is over {_BODY_LIMIT} bytes.")
        return (
            Backend.model_validate_json(body) if body else Backend.model_validate(dict(request.query_params))
        )
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "slow_upload", "The request body came too slowly.") from None
    except ValidationError as error:
        raise ApiError(400, "invalid_body", describe_errors(error)) from None


def _known(fleet: Fleet, backend: Backend) -> str:
    if backend.url not in fleet.replicas:
        raise ApiError(404, "backend_not_found", f"There is no backend {backend.url}. See /admin/backends.")
    return backend.url
