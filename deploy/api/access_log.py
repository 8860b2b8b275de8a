"""Gives every refusal a line in the log, whichever route or middleware it comes from."""

from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eyrie.deploy.api.http import REFUSAL, REQUEST_ID
from eyrie.deploy.engine.request_log import RequestLogger

_NOT_READY = ("/health", 503)  # a probe's answer, and no refusal


class AccessLog:
    def __init__(self, app: ASGIApp, request_logger: RequestLogger) -> None:
        self._app, self._logger = app, request_logger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def forward(message: Message) -> None:
            status = message.get("status", 200)
            if status >= 400 and (scope["path"], status) != _NOT_READY:
                fallback = {"reason": HTTPStatus(status).phrase}
                self._logger.log(stats, str(status), **scope.get(REFUSAL, fallback))
            await send(message)

        x_request_id = Headers(scope=scope).get(REQUEST_ID, "")
        with self._logger.tracking(scope["path"], x_request_id) as stats:
            return await self._app(scope, receive, forward)
