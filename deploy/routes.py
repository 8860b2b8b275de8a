"""The HTTP routes.

Serve cancels a route when its client disconnects, which aborts the request. Middleware that runs
the route in a task of its own, as Starlette's `BaseHTTPMiddleware` does, would hide that.
"""

import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from eyrie.cluster.errors import RETRY_AFTER_S, EyrieError, RequestError, WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine import Body, Engine
from eyrie.deploy.metrics import expose
from eyrie.deploy.openai_format import Formatter, Json, error_body
from eyrie.deploy.replies import join
from eyrie.deploy.schema import ChatBody, CompletionBody
from eyrie.deploy.status import Status

MAX_BODY_BYTES = 64 << 20


async def _no_peers() -> list[Status]:
    return []


def build_routes(
    engine: Engine,
    settings: Settings,
    replica: str,
    ask_peers: Callable[[], Awaitable[list[Status]]] = _no_peers,
) -> FastAPI:
    started = int(time.time())

    async def survey() -> list[Status]:
        statuses = [*await ask_peers(), Status.of(engine, replica)]
        return sorted(statuses, key=lambda status: status.replica)

    async def check_key(request: Request) -> None:
        if settings.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        expected = settings.api_key.get_secret_value().encode()
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin1"), expected):
            raise RequestError("send the server's API key as 'Authorization: Bearer KEY'", 401)

    async def respond(request: Request, kind: type[ChatBody] | type[CompletionBody]) -> Response:
        async def read() -> Body:
            return kind.parse(await _read_body(request))

        job = await engine.admit(read)
        formatter = Formatter(job.request.id, settings.api_name, is_chat=kind is ChatBody)
        if job.body.stream:
            include_usage = bool(job.body.stream_options.include_usage)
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
        text = expose({status.replica: status.metrics for status in await survey()})
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/cluster")
    async def cluster() -> Json:
        return {"replicas": [status.describe() for status in await survey()]}

    @app.get("/health")
    async def health() -> Response:
        if engine.coordinator.trouble and all(status.trouble for status in await survey()):
            raise WorkerLostError("no replica is ready")  # why is not for those without the key
        return Response()

    @app.exception_handler(EyrieError)
    async def report(request: Request, error: EyrieError) -> Response:
        headers = {"Retry-After": str(RETRY_AFTER_S)} if error.status in (429, 503) else {}
        return JSONResponse(error_body(error), error.status, headers)

    @app.exception_handler(HTTPException)
    async def report_route(request: Request, error: HTTPException) -> Response:
        return await report(request, RequestError(error.detail, error.status_code))

    @app.exception_handler(Exception)
    async def report_fault(request: Request, error: Exception) -> Response:
        return await report(request, EyrieError(f"the server failed: {type(error).__name__}"))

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
