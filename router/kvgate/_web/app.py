"""The FastAPI app.

No route declares a parameter or a reply's type to FastAPI, which would load 1.6 MB of pydantic 1 to check it.
"""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from kvgate._config.settings import Settings
from kvgate._web.admin import admin_routes
from kvgate._web.auth import ApiError, check_client
from kvgate._web.lifecycle import Service
from kvgate._web.metrics import StateCollector

_RELAYED = {
    "/v1/completions": "Create a completion",
    "/v1/chat/completions": "Create a chat completion",
    "/v1/responses": "Create a response",
    "/v1/messages": "Create a message",
    "/v1/embeddings": "Create embeddings",
    "/v1/rerank": "Rank documents for a query",
    "/generate": "Generate through SGLang's own API",
    "/v1/messages/count_tokens": "Count a message's tokens",
    "/tokenize": "Count a prompt's tokens",
}
_MODEL_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def create_app(settings: Settings | None = None) -> FastAPI:
    """The gateway as an ASGI app, for any asyncio server. Run one process, which owns the ledger.

    Without `settings`, they come from the `KVGATE_*` variables.
    """
    return build_app(Service(settings or Settings()))


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="kvgate",
        version=version("kvgate"),
        lifespan=service.lifespan,
        redirect_slashes=False,
        redoc_url=None,
    )
    # The handler knows its own routes, and answers 404 in OpenAI's shape for the rest.
    app.router.default = service

    app.include_router(admin_routes(service))

    async def cards(request: Request) -> list[dict[str, Any]]:
        fleet = await service.fleet()
        check_client(request, fleet.settings)
        return fleet.models()

    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="Whether the gateway is alive")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", summary="Whether any backend can take a request")
    async def ready() -> Response:
        if service.stopping:
            raise ApiError(503, "shutting_down", "This gateway is shutting down.")
        if not any(backend.healthy for backend in (await service.fleet()).state().backends):
            raise ApiError(503, "no_backend", "No backend is healthy. /admin/backends says why.")
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models", summary="The models that the backends serve")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await cards(request)})

    @app.get("/v1/models/{name:path}", summary="One model", openapi_extra={"parameters": [_MODEL_NAME]})
    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        for card in await cards(request):
            if card["id"] == name:
                return JSONResponse(card)
        raise ApiError(404, "model_not_found", f"No backend serves the model `{name[:200]}`. See /v1/models.")

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics(request: Request) -> Response:
        state = (await service.fleet()).state()
        registry = CollectorRegistry()
        registry.register(StateCollector(state))
        ProcessCollector(namespace="kvgate", registry=registry)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=media_type)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(405)
    async def wrong_method(request: Request, _: Exception) -> Response:
        message = f"There is no route {request.method} {request.url.path[:200]}."
        return ApiError(405, "unknown_route", message).response()

    _document_relayed_routes(app)
    return app


def _document_relayed_routes(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        body = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}
        responses = {"200": {"description": "The backend's reply, unchanged"}}
        for path, summary in _RELAYED.items():
            document["paths"][path] = {
                "post": {"summary": summary, "requestBody": body, "responses": responses}
            }
        return document

    app.openapi = openapi  # type: ignore[method-assign]
