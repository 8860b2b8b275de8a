"""What every HTTP route shares: the API key, reading the body, event streams and errors."""

import asyncio
import io
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, nullcontext, suppress
from functools import cache
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import SecretStr
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from eyrie.cluster.errors import RETRY_AFTER_S, EyrieError, RequestError
from eyrie.deploy.api.protocol.anthropic_errors import anthropic_error_body, is_anthropic
from eyrie.deploy.api.protocol.errors import encode, error_body
from eyrie.deploy.engine.memory_budget import Reservation
from eyrie.deploy.log_lines import explain

MAX_BODY_BYTES = 64 << 20
STALL_S = 60.0
BUFFERED_BYTES = "eyrie.buffered_bytes"  # a key of the ASGI scope, if the proxy has the whole body
REFUSAL = "eyrie.refusal"  # another, for the log: why the request got an error
REQUEST_ID = "x-request-id"
_LARGE_BODY_BYTES = 1 << 20
_LINGER_S = 5
_RETRY = {"Retry-After": str(RETRY_AFTER_S)}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: _RETRY,
    503: _RETRY,
}


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


class EventStream(StreamingResponse):
    """Closes its generator however the response ends.

    Starlette leaves that to the garbage collector.
    """

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)


def check_key(request: Request, expected: SecretStr | None) -> None:
    if expected is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = [bearer] if scheme.lower() == "bearer" else []
    keys += request.headers.getlist("x-api-key")[:1]
    secret = expected.get_secret_value().encode()
    if not any(secrets.compare_digest(key.encode("latin1"), secret) for key in keys):
        message = "send the server's API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise RequestError(message, 401, code="invalid_api_key")


class BodyReader:
    def __init__(self) -> None:
        # Serve copies a body several times on its way from the proxy, so large ones take turns.
        self._transfers = asyncio.Semaphore(2)

    async def read(self, request: Request, reservation: Reservation) -> bytes:
        """Only the bytes that have arrived are reserved, so a slow client holds no more."""
        check_size(size := declared_size(request))
        is_large = request.scope.get(BUFFERED_BYTES, 0) > _LARGE_BODY_BYTES
        async with self._transfers if is_large else nullcontext():
            reservation.check(size)
            return await _read_chunks(request, reservation)


async def _read_chunks(request: Request, reservation: Reservation) -> bytes:
    chunks = request.stream()
    with io.BytesIO() as body:  # joining the chunks would hold the body twice
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), STALL_S):
                check_size(body.tell() + len(chunk))
                reservation.grow(body.write(chunk))
        except TimeoutError:
            raise stalled() from None
        return body.getvalue()


def declared_size(request: Request) -> int:
    declared = request.headers.get("content-length", "")
    return int(declared[:20] if declared.isdecimal() else request.scope.get(BUFFERED_BYTES, 0))


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise RequestError(
            f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send a large file by its URL", 413
        )


def stalled() -> RequestError:
    return RequestError(f"no more of the body came for {STALL_S:g} s", 408)


async def drain_and_refuse(request: Request, error: EyrieError) -> Response:
    if error.status != 408:
        await _let_the_client_finish(request)
    return error_response(request.scope, error)


def error_response(
    scope: Scope, error: EyrieError, headers: Mapping[str, str] | None = None
) -> Response:
    scope[REFUSAL] = explain(error)
    body = anthropic_error_body(error) if is_anthropic(scope["path"]) else error_body(error)
    return JsonReply(body, error.status, headers or _ERROR_HEADERS.get(error.status))


def report_errors(app: FastAPI) -> None:
    """Give every kind of error a response in the shape of its route's API."""

    @cache
    def list_routes() -> list[str]:
        paths = get_openapi(title=app.title, version=app.version, routes=app.routes)["paths"]
        return [f"{method.upper()} {path}" for path in sorted(paths) for method in paths[path]]

    app.exception_handler(EyrieError)(drain_and_refuse)

    @app.exception_handler(HTTPException)
    async def report_route(request: Request, error: HTTPException) -> Response:
        await _let_the_client_finish(request)
        message = error.detail
        if error.status_code == 404:
            message = f"no such route: the routes are {', '.join(list_routes())}"
        elif allowed := (error.headers or {}).get("Allow"):
            message = f"this route takes {allowed}, and not {request.method[:16]}"
        return error_response(
            request.scope, RequestError(message, error.status_code), error.headers
        )

    @app.exception_handler(Exception)
    async def report_exception(request: Request, error: Exception) -> Response:
        failure = EyrieError(f"the server failed: {type(error).__name__}")
        return error_response(request.scope, failure)


async def _let_the_client_finish(request: Request) -> None:
    """Closing a connection in mid-upload resets it, and the client would never see the refusal."""
    will_close = request.headers.get("connection", "").lower() == "close"
    if will_close and BUFFERED_BYTES not in request.scope:
        chunks = request.stream()
        # The last means that the body was read already.
        with suppress(TimeoutError, ClientDisconnect, RuntimeError):
            async with asyncio.timeout(STALL_S):
                while await asyncio.wait_for(anext(chunks, b""), _LINGER_S):
                    pass
