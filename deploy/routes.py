"""The HTTP routes.

Serve cancels a route when its client disconnects, which aborts the request. Middleware that runs
the route in a task of its own, as Starlette's `BaseHTTPMiddleware` does, would hide that.
"""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import WorkerInfo
from eyrie.deploy.engine import Engine
from eyrie.deploy.metrics import SchedulerCollector
from eyrie.deploy.openai_format import Formatter, Json, error_body
from eyrie.deploy.replies import join
from eyrie.deploy.schema import ChatBody, CompletionBody

MAX_BODY_BYTES = 64 << 20


def build_routes(engine: Engine, settings: Settings, replica: str) -> FastAPI:
    started = int(time.time())

    async def check_key(request: Request) -> None:
        if settings.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        expected = settings.api_key.get_secret_value().encode()
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin1"), expected):
            raise RequestError("send the server's API key as 'Authorization: Bearer KEY'", 401)

    async def respond(request: Request, kind: type[ChatBody] | type[CompletionBody]) -> Response:
        body = kind.parse(await _read_body(request))
        job = await engine.admit(body)
        formatter = Formatter(job.request.id, settings.api_name, is_chat=kind is ChatBody)
        if body.stream:
            include_usage = bool(body.stream_options.include_usage)
            return _EventStream(formatter.events(engine.stream(job), include_usage))
        return JSONResponse(formatter.whole(join([piece async for piece in engine.stream(job)])))

    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from outside
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await respond(request, ChatBody)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, CompletionBody)

    @guarded.get("/v1/models")
    async def models() -> Json:
        model = {
            "id": settings.api_name,
            "object": "model",
            "created": started,
            "owned_by": "eyrie",
            "max_model_len": engine.admission.max_model_len,
        }
        return {"object": "list", "data": [model]}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        collector = SchedulerCollector(engine.coordinator.scheduler, replica)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/cluster")
    async def cluster() -> Json:
        workers = [_describe(worker) for worker in engine.coordinator.workers]
        links = [
            {"from": str(link.sender), "to": str(link.receiver), "transport": link.transport}
            for worker in engine.coordinator.workers
            if (link := worker.link)
        ]
        # A replica is replaced whole when it loses a worker, so it never leaves its first epoch.
        return {"replicas": [{"id": replica, "epoch": 0, "workers": workers, "links": links}]}

    @app.get("/health")
    async def health() -> Response:
        engine.coordinator.check_health()
        return Response()

    @app.exception_handler(EyrieError)
    async def report(request: Request, error: EyrieError) -> Response:
        return JSONResponse(error_body(error), error.status)

    @app.exception_handler(HTTPException)
    async def report_route(request: Request, error: HTTPException) -> Response:
        return await report(request, RequestError(error.detail, error.status_code))

    app.include_router(guarded)
    return app


class _EventStream(StreamingResponse):
    """Closes its events however the response ends; Starlette leaves that to the collector."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413)
    return bytes(body)


def _describe(worker: WorkerInfo) -> dict[str, Any]:
    return {
        "role": worker.address.role,
        "node": worker.node,
        "pid": worker.pid,
        "device": worker.device,
        "layers": [worker.layers.start, worker.layers.stop] if worker.layers else None,
    }
