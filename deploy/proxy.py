"""Runs in Serve's HTTP proxies, and answers for Eyrie while no replica can.

Left alone, a proxy holds a request until a replica is up, and gives a 404 for an application that
is not deployed. It loads this if `ray start` has the variables in `ENVIRONMENT`.
"""

import json

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eyrie.cluster.errors import RETRY_AFTER_S, EyrieError
from eyrie.deploy.openai_format import error_body

ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middlewares"}
_HEALTH_TIMEOUT = (b"x-request-timeout-seconds", b"3")  # Serve's own header


def middlewares() -> list[Middleware]:
    return [Middleware(StandIn)]


class StandIn:
    """Eyrie's own errors are JSON, so an error that is not is the proxy's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == "/health":
            scope = {**scope, "headers": [*scope["headers"], _HEALTH_TIMEOUT]}
        elif not path.startswith("/v1/"):
            return await self._app(scope, receive, send)
        is_replaced = False

        async def forward(message: Message) -> None:
            nonlocal is_replaced
            if message["type"] == "http.response.start" and _is_the_proxys_error(message):
                is_replaced = True
                await _refuse(send, is_full=message["status"] == 429 and path != "/health")
            if not is_replaced:
                await send(message)

        return await self._app(scope, receive, forward)


def _is_the_proxys_error(start: Message) -> bool:
    kinds = (value for name, value in start["headers"] if name.lower() == b"content-type")
    return start["status"] >= 400 and b"json" not in next(kinds, b"")


async def _refuse(send: Send, is_full: bool) -> None:
    if is_full:
        error = EyrieError("too many requests are waiting for a replica; try again shortly", 429)
    else:
        error = EyrieError("no replica answered: it is starting, stopping or has failed", 503)
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"%d" % RETRY_AFTER_S)]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(error_body(error)).encode()})
