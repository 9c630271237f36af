"""As much of a Kubernetes API server as a list and a watch of EndpointSlices need."""

import asyncio
import json

from aiohttp import web


def endpoint(address, pod=None, **conditions):
    return {"addresses": [address], "conditions": conditions, "targetRef": {"uid": pod or address}}


def endpoint_slice(name, *endpoints, ports=None, family="IPv4"):
    ports = {"": 8000} if ports is None else ports
    return {
        "metadata": {"name": name},
        "addressType": family,
        "ports": [{"name": name, "port": port, "protocol": "TCP"} for name, port in ports.items()] or None,
        "endpoints": list(endpoints) or None,
    }


class MockApiServer:
    def __init__(self):
        self.slices, self.version = {}, 1
        self.token = "first-token"
        #: A status and a body to answer with, in place of the real reply.
        self.answer = None
        #: Whether `answer` applies only to watches.
        self.answers_lists_normally = False
        #: The query of each request.
        self.asked = []
        self._watches = []

    async def start(self, tls=None):
        app = web.Application()
        app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/llm/endpointslices", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()

    @property
    def watched(self):
        return bool(self._watches)

    @property
    def times_listed(self):
        return sum("watch" not in query for query in self.asked)

    def put(self, item, notify=True):
        kind = "MODIFIED" if item["metadata"]["name"] in self.slices else "ADDED"
        self.slices[item["metadata"]["name"]] = item
        if notify:
            self.send_event(kind, item)

    def delete(self, name):
        self.send_event("DELETED", self.slices.pop(name))

    def send_event(self, kind, item):
        self.version += 1
        item.setdefault("metadata", {})["resourceVersion"] = str(self.version)
        line = json.dumps({"type": kind, "object": item}).encode() + b"\n"
        # In two parts, since an event need not be one chunk.
        self.send(line[:20])
        self.send(line[20:])

    def send(self, data):
        """`None` ends the watches."""
        for queue in self._watches:
            queue.put_nowait(data)

    async def _handle(self, request):
        self.asked.append(dict(request.query))
        is_watch = "watch" in request.query
        assert request.query["labelSelector"] == "kubernetes.io/service-name=engine"
        if request.headers.get("authorization") != (self.token and f"Bearer {self.token}"):
            return web.json_response({"message": "Unauthorized"}, status=401)
        if self.answer and (is_watch or not self.answers_lists_normally):
            return web.Response(status=self.answer[0], text=self.answer[1])
        if not is_watch:
            metadata = {"resourceVersion": str(self.version)}
            return web.json_response({"metadata": metadata, "items": list(self.slices.values())})
        reply, queue = web.StreamResponse(), asyncio.Queue()
        self._watches.append(queue)
        try:
            await reply.prepare(request)
            while (data := await queue.get()) is not None:
                await reply.write(data)
                await asyncio.sleep(0.001)
        finally:
            self._watches.remove(queue)
        return reply
