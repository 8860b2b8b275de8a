"""Middleware for Serve's HTTP proxies, which buffers uploads and reports missing replicas.

Left alone, a proxy holds a request until a replica is up, gives a 404 for an application that is
not deployed, drops a request whose replica dies, and takes any number of bodies of any size into
memory. It loads this if `ray start` has the variables in `ENVIRONMENT`.
"""

import logging
import string
import uuid
from urllib.parse import quote

import uvicorn.config
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eyrie.cluster.errors import BusyError, EyrieError, WorkerLostError
from eyrie.deploy.api.http import (
    BUFFERED_BYTES,
    REQUEST_ID,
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
from eyrie.deploy.log_lines import explain, format_line, log_to_stdout

logger = logging.getLogger("eyrie.requests")

ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middlewares"}
_HEALTH_TIMEOUT = (b"x-request-timeout-seconds", b"3")  # Serve's own header
_OUR_PATHS = {
    *BODY_OF_PATH,
    "/tokenizer_info",
    "/health",
    "/metrics",
    "/cluster",
    "/version",
    "/openapi.json",
}
_PROXY_STATUSES = (404, 408, 429, 503)  # the statuses that Serve itself answers with
_MAX_ID_LENGTH = 128


def middlewares() -> list[Middleware]:
    """Serve calls this before it starts its HTTP server."""
    # httptools skips the body of a request with `Upgrade: h2c`, which curl --http2 and Java send.
    uvicorn.config.HTTP_PROTOCOLS["auto"] = uvicorn.config.HTTP_PROTOCOLS["h11"]
    log_to_stdout("warning")
    return [Middleware(BufferBodies), Middleware(ReplicaErrors), Middleware(RequestIds)]


class RequestIds:
    """Gives each request an `X-Request-Id` of printable ASCII, and returns it with the response.

    Serve would fail on one that is not UTF-8, and adds none to the responses of this module.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_ours(scope):
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        given = headers.get(REQUEST_ID, "").encode("latin1")
        request_id = quote(given, string.punctuation)[:_MAX_ID_LENGTH] or str(uuid.uuid4())
        headers[REQUEST_ID] = request_id

        async def forward(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID] = request_id
            await send(message)

        return await self._app(scope, receive, forward)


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
            _log(scope, error)
            # The traceback would keep the body in memory.
            response = await drain_and_refuse(request, error.with_traceback(None))
        return await response(scope, receive, send)


class ReplicaErrors:
    """Gives a request that no replica has answered in full an error in its API's shape."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_ours(scope):
            return await self._app(scope, receive, send)
        if (path := scope["path"]) == "/health":
            scope = {**scope, "headers": [*scope["headers"], _HEALTH_TIMEOUT]}
        response = _WatchedResponse(receive, send)
        await self._app(scope, response.receive, response.forward)
        if response.has_client_left:
            return None

        error: EyrieError
        if response.is_open_stream:
            error = WorkerLostError("the replica was lost in mid-stream; send the request again")
            _log(scope, error)
            await send({"type": "http.response.body", "body": _error_event(path, error)})
        elif not response.has_started:
            if response.proxy_status == 429 and path != "/health":
                error = BusyError("too many requests are waiting for a replica; try again shortly")
            else:
                error = WorkerLostError(
                    "no replica answered: it is starting, stopping or has failed"
                )
            if path != "/health":
                _log(scope, error)
            await error_response(scope, error)(scope, receive, send)
        return None


def _is_ours(scope: Scope) -> bool:
    path: str = scope.get("path", "")
    return scope["type"] == "http" and (path in _OUR_PATHS or path.startswith("/v1/models"))


def _log(scope: Scope, error: EyrieError) -> None:
    fields = {"route": scope["path"], "outcome": error.status, **explain(error)}
    x_request_id = Headers(scope=scope).get(REQUEST_ID, "")
    logger.warning("%s", format_line(fields | {"x_request_id": x_request_id}))


def _error_event(path: str, error: EyrieError) -> bytes:
    if is_anthropic(path):
        return anthropic_event(anthropic_error_body(error))
    return sse_event(error_body(error))


class _WatchedResponse:
    """Forwards a replica's response, and holds back Serve's own errors, which are not JSON."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.proxy_status: int | None = None
        self.has_started = self.is_open_stream = self.has_client_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        self.has_client_left |= message["type"] == "http.disconnect"
        return message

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
