"""Middleware for Serve's HTTP proxies, which buffers uploads and reports missing replicas.

Left alone, a proxy holds a request until a replica is up, gives a 404 for an application that is
not deployed, drops a request whose replica dies, and takes any number of bodies of any size into
memory. It loads this if `ray start` has the variables in `ENVIRONMENT`.
"""

import uvicorn.config
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eyrie.cluster.errors import BusyError, EyrieError, WorkerLostError
from eyrie.deploy.api.http import (
    BUFFERED_BYTES,
    check_size,
    declared_size,
    drain_and_refuse,
    error_response,
)
from eyrie.deploy.api.paths import BODY_OF_PATH
from eyrie.deploy.api.protocol.anthropic_errors import (
    anthropic_error_body,
    anthropic_event,
    is_anthropic,
)
from eyrie.deploy.api.protocol.errors import error_body, sse_event
from eyrie.deploy.api.uploads import UploadBuffer

ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middlewares"}
_HEALTH_TIMEOUT = (b"x-request-timeout-seconds", b"3")  # Serve's own header
_OUR_PATHS = {*BODY_OF_PATH, "/health", "/metrics", "/cluster", "/version", "/openapi.json"}
_PROXY_STATUSES = (404, 408, 429, 503)  # the statuses that Serve itself answers with


def middlewares() -> list[Middleware]:
    """Serve calls this before it starts its HTTP server."""
    # httptools skips the body of a request with `Upgrade: h2c`, which curl --http2 and Java send.
    uvicorn.config.HTTP_PROTOCOLS["auto"] = uvicorn.config.HTTP_PROTOCOLS["h11"]
    return [Middleware(BufferBodies), Middleware(ReplicaErrors)]


class BufferBodies:
    """A request goes on to a replica only once its body is whole, and known to fit.

    Other applications on the cluster keep their own limits.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self.buffer = app, UploadBuffer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] not in BODY_OF_PATH:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            check_size(declared_size(request))
            with self.buffer.open() as upload:
                replay = await self.buffer.read(upload, receive)
                return await self._app({**scope, BUFFERED_BYTES: upload.num_bytes}, replay, send)
        except ClientDisconnect:
            return None
        except EyrieError as error:
            # The traceback would keep the body in memory.
            response = await drain_and_refuse(request, error.with_traceback(None))
        return await response(scope, receive, send)


class ReplicaErrors:
    """Gives a request that no replica has answered in full an error in its API's shape."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if scope["type"] != "http" or not (path in _OUR_PATHS or path.startswith("/v1/models")):
            return await self._app(scope, receive, send)
        if path == "/health":
            scope = {**scope, "headers": [*scope["headers"], _HEALTH_TIMEOUT]}
        response = _WatchedResponse(send)
        await self._app(scope, receive, response.forward)

        error: EyrieError
        if response.is_open_stream:
            error = WorkerLostError("the replica was lost in mid-stream; send the request again")
            await send({"type": "http.response.body", "body": _error_event(path, error)})
        elif not response.has_started:
            if response.proxy_status == 429 and path != "/health":
                error = BusyError("too many requests are waiting for a replica; try again shortly")
            else:
                error = WorkerLostError(
                    "no replica answered: it is starting, stopping or has failed"
                )
            await error_response(path, error)(scope, receive, send)
        return None


def _error_event(path: str, error: EyrieError) -> bytes:
    if is_anthropic(path):
        return anthropic_event(anthropic_error_body(error))
    return sse_event(error_body(error))


class _WatchedResponse:
    """Forwards a replica's response, and holds back Serve's own errors, which are not JSON."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.proxy_status: int | None = None
        self.has_started = self.is_open_stream = False

    async def forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            media_type = Headers(raw=list(message["headers"])).get("content-type", "")
            if message["status"] in _PROXY_STATUSES and "json" not in media_type:
                self.proxy_status = message["status"]
            self.has_started = self.proxy_status is None
            self.is_open_stream = media_type.startswith("text/event-stream")
        elif not message.get("more_body"):
            self.is_open_stream = False
        if self.has_started:
            await self._send(message)
