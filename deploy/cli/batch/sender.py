"""Sends requests as fast as the server takes them, and again if it is busy or away."""

import asyncio
import io
import json
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from eyrie.cluster.errors import RETRY_AFTER_S, EyrieError
from eyrie.deploy.cli.batch.requests import BatchRequest, InvalidRequest
from eyrie.deploy.cli.batch.results import Reply

MAX_HELD_BYTES = 128 << 20  # of bodies; a proxy reads no more than this at once either
_AWAY_STATUSES = (408, 502, 503)
_GROWTH_PER_REPLY = 0.25  # so a queue that stays full refuses about one upload in five
_KEEPALIVE_S = 10
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)  # a request may queue for long


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None
    check_alive: Callable[[], None] = lambda: None  # raises if it cannot come back


class _ServerAwayError(Exception):
    pass


class Sender:
    def __init__(self, server: Server, max_concurrency: int, retry_timeout_s: float) -> None:
        self._server, self._retry_timeout_s = server, retry_timeout_s
        self._max_concurrency = max_concurrency
        self._window = float(max_concurrency)  # how many requests the server is thought to take
        self._num_in_flight = 0
        self._num_held = self._num_held_bytes = 0  # in flight, or waiting to be sent again
        self._away_since: float | None = None
        self._changed = asyncio.Condition()

    async def run(
        self,
        requests: Iterator[BatchRequest | InvalidRequest],
        on_reply: Callable[[BatchRequest, Reply], None],
        on_invalid: Callable[[InvalidRequest], None],
    ) -> None:
        async def settle(request: BatchRequest) -> None:
            on_reply(request, await self._send_until_answered(http, request))
            async with self._changed:
                self._num_held -= 1
                self._num_held_bytes -= len(request.body)
                self._changed.notify_all()

        headers = {"Content-Type": "application/json"}
        if self._server.api_key:
            headers["Authorization"] = f"Bearer {self._server.api_key}"
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket)
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, headers=headers, timeout=_TIMEOUT
                ) as http,
                asyncio.TaskGroup() as tasks,
            ):
                while request := await asyncio.to_thread(next, requests, None):
                    if isinstance(request, InvalidRequest):
                        on_invalid(request)
                        continue
                    self._num_held += 1
                    self._num_held_bytes += len(request.body)
                    tasks.create_task(settle(request))
                    async with self._changed:
                        await self._changed.wait_for(self._can_hold_more)
        except* (EyrieError, OSError) as errors:
            raise errors.exceptions[0] from None

    def _can_hold_more(self) -> bool:
        return self._num_held < self._max_concurrency and self._num_held_bytes < MAX_HELD_BYTES

    async def _send_until_answered(
        self, http: aiohttp.ClientSession, request: BatchRequest
    ) -> Reply:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._num_in_flight < int(self._window))
                self._num_in_flight += 1
            try:
                reply = await self._post(http, request)
            except _ServerAwayError as error:
                self._check_worth_waiting(str(error))
            else:
                self._away_since = None
                if reply.status != 429:
                    self._window = min(self._window + _GROWTH_PER_REPLY, self._max_concurrency)
                    return reply
                self._window = max(self._num_in_flight - 1, 1)
            finally:
                self._num_in_flight -= 1
                async with self._changed:
                    self._changed.notify_all()
            await asyncio.sleep(RETRY_AFTER_S * random.uniform(1, 1.5))

    async def _post(self, http: aiohttp.ClientSession, request: BatchRequest) -> Reply:
        url = self._server.url
        try:
            async with http.post(
                url + request.route, data=io.BytesIO(request.body), allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _ServerAwayError(str(error) or type(error).__name__) from None
        status, body = response.status, None
        with suppress(ValueError):
            body = json.loads(content)
        if status in (401, 403):
            raise EyrieError(f"{url} answered {status} {response.reason}; check --api-key")
        # Eyrie always answers in JSON. Anything else is from a proxy, for itself or in its place.
        is_eyrie = isinstance(body, dict)
        if status in _AWAY_STATUSES or not (is_eyrie or status in (400, 413, 429, 504)):
            raise _ServerAwayError(f"{status} {response.reason}")
        fields = body if isinstance(body, dict) else {}
        return Reply(status, response.headers.get("X-Request-Id") or fields.get("id"), fields)

    def _check_worth_waiting(self, reason: str) -> None:
        self._server.check_alive()
        now = time.monotonic()
        self._away_since = self._away_since or now
        if now - self._away_since >= self._retry_timeout_s:
            raise EyrieError(
                f"{self._server.url} has not served for {self._retry_timeout_s:g} s ({reason}); "
                "once it does, run the same command to resume"
            )


def _keepalive_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Without probes, a machine that has vanished looks like a long queue for ever."""
    family, kind, protocol, *_ = target
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_S)
    return sock
