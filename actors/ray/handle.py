"""The coordinator's hold on one worker's Ray actor: calls to it, and its heartbeat."""

import asyncio
from contextlib import suppress
from typing import Any, cast

import ray

from eyrie.actors.ray.worker import EyrieWorker
from eyrie.cluster.errors import EyrieError, StartupError, UnusableCardError, WorkerLostError
from eyrie.cluster.topology import Address, WorkerInfo
from eyrie.models.errors import first_line

# OpenMP's default spin after each product would take the cores from the next worker in the ring.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "20000"}
_BEAT_S = 1.0
# Between beats. A Ray call takes milliseconds from the cores that the model is on.
_SHORTEST_REST_S, _LONGEST_REST_S = 0.2, 3.0
# Loading a library from a cold disk keeps every other thread of a process waiting.
_MOST_MISSED_BEATS, _MOST_MISSED_WHILE_LOADING = 10, 180
_ACTOR_CLASS = cast(Any, ray.remote)(concurrency_groups={"heart": 1})(EyrieWorker)


class Member:
    def __init__(self, address: Address, seat: dict[str, Any], num_threads: int | None) -> None:
        self.address = address
        self.info: WorkerInfo | None = None  # once it has loaded
        self._busy_s = 0.0
        self._was_read = asyncio.Event()
        self._is_sound = True
        self.shift: asyncio.Task[None] | None = None  # its serving, which ends in a halt or a fault
        self._actor = _ACTOR_CLASS.options(
            max_restarts=0,  # a worker that was silently restarted would have an empty KV cache
            enable_task_events=False,
            runtime_env={"env_vars": _SHORT_SPIN},
            **seat,
        ).remote(address, num_threads)
        self._heart = asyncio.create_task(self._follow_heartbeat())

    def read_busy_s(self) -> float:
        """As of the last beat, and brings the next one forward.

        So a reader who keeps asking is one reading behind, and nobody else pays for that.
        """
        self._was_read.set()
        return self._busy_s

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises `WorkerLostError` if it or its peer is lost, and `StartupError` if it fails."""
        answer = _as_future(getattr(self._actor, method).remote(*arguments))
        await asyncio.wait([answer, self._heart], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise WorkerLostError(f"the worker {self.address} {self._heart.result()}")
        try:
            return answer.result()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UnusableCardError | WorkerLostError):
                raise type(error.cause)(str(error.cause)) from None
            reason = first_line(error.cause)
            raise StartupError(f"the worker {self.address} failed: {reason}") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"the worker {self.address} ended: {first_line(error)}") from None

    def resume(self) -> None:
        self.shift = asyncio.create_task(self._serve())
        self.shift.add_done_callback(_disregard)

    async def stand_down(self, patience_s: float) -> bool:
        """After `Halt`. Whether it has let go of its links and its work in time, and can go on."""
        with suppress(EyrieError, TimeoutError):
            async with asyncio.timeout(patience_s):
                if self.shift:
                    await asyncio.wait([self.shift])
                if self.info and self._is_sound:
                    await self.call("unlink")
                    self.shift = None
                    return True
        return False

    def say_farewell(self) -> Any:
        """For a caller that cannot await: a future of the worker's removing its files."""
        return self._actor.unlink.remote().future()

    def kill(self) -> None:
        self._is_sound = False
        for task in self._heart, self.shift:
            if task:
                task.cancel()
        ray.kill(self._actor)

    async def _serve(self) -> None:
        try:
            fault = await self.call("serve")
        except EyrieError as error:
            self._is_sound = False
            raise WorkerLostError(str(error)) from None
        if fault:  # of a link, and so of its other end
            raise WorkerLostError(fault)

    async def _follow_heartbeat(self) -> str:
        """Returns how it ended. Beats are counted, so a pause of our own blames nobody."""
        method = self._actor.beat.options(concurrency_group="heart")
        while True:
            beat = _as_future(method.remote())
            num_missed = 0
            while not (await asyncio.wait([beat], timeout=_BEAT_S))[0]:
                num_missed += 1
                if num_missed >= (_MOST_MISSED_BEATS if self.info else _MOST_MISSED_WHILE_LOADING):
                    return f"has had no heartbeat for {num_missed * _BEAT_S:.0f} s"
            if error := beat.exception():
                return f"ended: {first_line(error)}"
            self._busy_s = beat.result()
            await self._rest()

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_REST_S):
                await asyncio.sleep(_SHORTEST_REST_S)
                await self._was_read.wait()
        self._was_read.clear()


def _as_future(reference: Any) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(reference.future())
    future.add_done_callback(_disregard)
    return future


def _disregard(ended: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging a fault that nobody had cause to read."""
    if not ended.cancelled():
        ended.exception()
