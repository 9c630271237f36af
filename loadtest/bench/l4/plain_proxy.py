"""The baseline: a FastAPI route that forwards with one shared httpx client, as most people first write it.

python plain_proxy.py PORT REPLICA_URL
"""

import sys

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response


def create_app(replica: str) -> FastAPI:
    app = FastAPI()
    # By default httpx would cap the users at 100 and fail them after 5 s.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    client = httpx.AsyncClient(base_url=replica, limits=limits, timeout=600, trust_env=False)

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"])
    async def forward(path: str, request: Request) -> Response:
        body, headers = await request.body(), {"content-type": "application/json"}
        reply = await client.request(request.method, f"/v1/{path}", content=body, headers=headers)
        return Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
