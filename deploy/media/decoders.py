"""Runs native decoders in child processes, so that a bad file fails only its own request."""

import asyncio
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from eyrie.deploy.child_process.parent import ChildEndedError, ChildProcess
from eyrie.models.errors import ImageError

_PROGRAM = "eyrie.deploy.media.decoder_process"

T = TypeVar("T")


@dataclass(frozen=True)
class DecoderLimits:
    """The limits for one file, from opening it to the last call."""

    memory_bytes: int = 1 << 30
    cpu_seconds: float = 30
    call_cpu_seconds: float = math.inf  # of one call, so that a bomb is refused sooner
    wall_seconds: float = 120  # for a decoder that hangs idle, or on a machine that is busy


class Decoder:
    """One file that is open in a child process. Every failure is an `ImageError`."""

    def __init__(self, reader: str, limits: DecoderLimits) -> None:
        self._child, self._limits = ChildProcess(_PROGRAM, limits.memory_bytes, reader), limits
        self._thread = ThreadPoolExecutor(1, "eyrie-decoder")
        self._cpu_seconds_left = limits.cpu_seconds
        self._deadline = asyncio.get_running_loop().time() + limits.wall_seconds

    async def load(self, data: bytes) -> None:
        await self._exchange(data)

    async def call(self, result_type: type[T], method: str, *arguments: object) -> T:
        """Run a method of the reader. Its arguments and its result travel as msgpack."""
        result = await self._exchange(msgspec.msgpack.encode([method, arguments]))
        return msgspec.convert(result, result_type)

    def close(self) -> None:
        self._child.kill()
        self._thread.submit(self._child.close)  # after the call that may still be using the pipes
        self._thread.shutdown(wait=False)

    async def _exchange(self, request: bytes) -> Any:
        limits = self._limits
        cpu_seconds = min(self._cpu_seconds_left, limits.call_cpu_seconds)
        try:
            async with asyncio.timeout_at(self._deadline):
                call = self._thread.submit(self._child.call, request, cpu_seconds)
                reply = await asyncio.wrap_future(call)
        except TimeoutError:
            raise ImageError(f"it was not decoded within {limits.wall_seconds:g} s") from None
        except ChildEndedError as error:
            limit = cpu_seconds if cpu_seconds == limits.call_cpu_seconds else limits.cpu_seconds
            raise ImageError(
                f"decoding it takes more than {limit:g} s of processor time"
                if error.is_out_of_time
                else "its decoder crashed: the file is damaged, or needs more than "
                f"{limits.memory_bytes >> 20:,} MiB of memory"
            ) from None
        self._cpu_seconds_left -= reply.cpu_seconds
        fault, result = msgspec.msgpack.decode(reply.body)
        if fault is not None:
            raise ImageError(fault)
        return result


class DecoderPool:
    """Each file gets a new process, so no file can leave anything behind for the next."""

    def __init__(self, num_at_once: int = 2) -> None:
        self._slots = asyncio.Semaphore(num_at_once)

    @asynccontextmanager
    async def open(self, reader: str, data: bytes, limits: DecoderLimits) -> AsyncIterator[Decoder]:
        """Leaving the context kills the process, and so does cancelling the task.

        `reader` names a class as `module:Class`, which only the child imports. It is built from the
        file's bytes, and refuses the file by raising `ImageError`.
        """
        async with self._slots:
            decoder = Decoder(reader, limits)
            try:
                await decoder.load(data)
                yield decoder
            finally:
                decoder.close()
