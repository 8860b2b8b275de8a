"""Receives request bodies in Serve's proxy, so that no replica waits for a slow client.

Only bytes that have arrived count towards the buffer. When it is full, the oldest upload goes on
and the others are not read for the moment, so a burst of quick clients only has to wait. A slow
client gives way to them, with a 429.
"""

import asyncio
import io
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from eyrie.actors import process
from eyrie.cluster.errors import BusyError
from eyrie.deploy.api import http

BUFFER_BYTES = 128 << 20
MAX_PAUSED = 256  # the HTTP server holds about 300 KB for each
SLOW_S = 5.0  # a client is slow once its upload has kept us waiting this long in all
_TICK_S = 1.0


@dataclass(eq=False)
class Upload:
    num_bytes: int = 0
    waited_s: float = 0.0


class UploadBuffer:
    def __init__(self) -> None:
        self.num_bytes = 0
        self._holders: dict[Upload, None] = {}  # the oldest first
        self._num_paused = 0
        self._released = asyncio.Event()
        self._trimmer = process.Trimmer()

    @contextmanager
    def open(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            self._release(upload)

    async def read(self, upload: Upload, receive: Receive) -> Receive:
        """Wait for the whole body, and return a `receive` that gives it again."""
        # Serve drops the message once a replica has fetched it, and tells us in no other way. A
        # plain dict cannot be watched, and the empty message is for Serve to keep as its last.
        whole: Message = OrderedDict(type="http.request", more_body=True)
        whole["body"] = await self._gather(upload, receive)
        weakref.finalize(whole, self._release, upload)
        messages = deque[Message]([whole, {"type": "http.request", "body": b""}])

        async def replay() -> Message:
            return messages.popleft() if messages else await receive()

        return replay

    async def _gather(self, upload: Upload, receive: Receive) -> bytes:
        with io.BytesIO() as body:
            while True:
                message = await self._wait_for_client(upload, receive)
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                self._hold(upload, body.write(message.get("body", b"")))
                http.check_size(upload.num_bytes)
                if not message.get("more_body"):
                    return body.getvalue()
                await self._wait_for_room(upload)

    async def _wait_for_client(self, upload: Upload, receive: Receive) -> Message:
        stalled_at_s = upload.waited_s + http.STALL_S
        while upload.waited_s < stalled_at_s:
            if self._num_paused and upload.num_bytes and upload.waited_s > SLOW_S:
                raise BusyError("the server has no room for a slow upload now; try again shortly")
            started = time.monotonic()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        return await receive()
            finally:
                upload.waited_s += time.monotonic() - started
        raise http.stalled()

    async def _wait_for_room(self, upload: Upload) -> None:
        """The oldest upload may overfill the buffer, since partial bodies would never drain it."""
        while self.num_bytes > BUFFER_BYTES and upload is not next(iter(self._holders)):
            if self._num_paused >= MAX_PAUSED:
                raise BusyError("too many uploads are waiting; try again shortly")
            self._num_paused += 1
            try:
                await self._released.wait()
            finally:
                self._num_paused -= 1

    def _hold(self, upload: Upload, num_bytes: int) -> None:
        self._holders[upload] = None
        upload.num_bytes += num_bytes
        self.num_bytes += num_bytes

    def _release(self, upload: Upload) -> None:
        if upload in self._holders:
            del self._holders[upload]
            self.num_bytes -= upload.num_bytes
            self._trimmer.note_freed(upload.num_bytes)
            self._released.set()
            self._released.clear()
