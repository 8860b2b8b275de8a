"""The coordinator's handle on one worker's Ray actor. It makes calls and follows the heartbeat."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import ray

from eyrie.actors.process import SHORT_SPIN
from eyrie.actors.ray.worker import EyrieWorker
from eyrie.cluster.errors import EyrieError, StartupError, UnusableGpuError, WorkerLostError
from eyrie.cluster.topology import Address, WorkerInfo
from eyrie.models.errors import first_line

# An actor takes the first GPU that it sees, so Ray must hide the others, whatever the node says.
ACTOR_ENVIRONMENT = SHORT_SPIN | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}
_BEAT_S = 1.0
# The interval between heartbeats. Each Ray call takes milliseconds from the model's cores.
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.2, 3.0
# Loading a library from a cold disk keeps every other thread of a process waiting.
_MAX_MISSED_BEATS, _MAX_MISSED_WHILE_LOADING = 10, 180
_ACTOR_CLASS = cast(Any, ray.remote)(concurrency_groups={"heartbeat": 1, "learning": 1})(
    EyrieWorker
)


class WorkerHandle:
    def __init__(self, address: Address, bundle: dict[str, Any], num_threads: int | None) -> None:
        self.address = address
        self.info: WorkerInfo | None = None  # set once the worker has loaded
        self._busy_s = 0.0
        self._was_read = asyncio.Event()
        self._is_healthy = True
        self.serve_task: asyncio.Task[None] | None = None  # ends at a halt or an error
        self._actor = _ACTOR_CLASS.options(
            max_restarts=0,  # a worker that was silently restarted would have an empty KV cache
            enable_task_events=False,
            runtime_env={"env_vars": ACTOR_ENVIRONMENT},
            **bundle,
        ).remote(address, num_threads)
        self._heartbeat = asyncio.create_task(self._follow_heartbeat())

    def read_busy_s(self) -> float:
        """The worker's busy time as of the last heartbeat. Reading it brings the next one forward.

        So heartbeats are frequent only while someone is watching.
        """
        self._was_read.set()
        return self._busy_s

    async def call(self, method: str, *arguments: object, **options: object) -> Any:
        """Raises `WorkerLostError` if a worker is lost, and `StartupError` if the call fails."""
        result = _as_future(getattr(self._actor, method).options(**options).remote(*arguments))
        await asyncio.wait([result, self._heartbeat], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            loss = "was ended" if self._heartbeat.cancelled() else self._heartbeat.result()
            raise WorkerLostError(f"the worker {self.address} {loss}")
        try:
            return result.result()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UnusableGpuError | WorkerLostError):
                raise type(error.cause)(str(error.cause)) from None
            reason = first_line(error.cause)
            raise StartupError(f"the worker {self.address} failed: {reason}") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"the worker {self.address} ended: {first_line(error)}") from None

    def resume(self) -> None:
        self.serve_task = asyncio.create_task(self._serve())
        self.serve_task.add_done_callback(_ignore_exception)

    async def wait_until_halted(self) -> None:
        """Raises `WorkerLostError` if the worker cannot be kept."""
        if self.serve_task:
            await asyncio.wait([self.serve_task])
        if not (self.info and self._is_healthy):
            raise WorkerLostError(f"the worker {self.address} was lost")
        self.serve_task = None

    def request_cleanup(self) -> Any:
        """Ask the worker to remove its files. Returns a future, for a caller that cannot await."""
        return self._actor.unlink.remote().future()

    def kill(self) -> None:
        self._is_healthy = False
        for task in self._heartbeat, self.serve_task:
            if task:
                task.cancel()
        ray.kill(self._actor)

    async def _serve(self) -> None:
        try:
            link_error = await self.call("serve")
        except EyrieError as error:
            self._is_healthy = False
            raise WorkerLostError(str(error)) from None
        if link_error:  # the worker at the link's other end is the one that failed
            raise WorkerLostError(link_error)

    async def _follow_heartbeat(self) -> str:
        """Returns how the worker was lost.

        Missed beats are counted instead of timed, so that a pause of this process blames no worker.
        """
        method = self._actor.beat.options(concurrency_group="heartbeat")
        while True:
            beat = _as_future(method.remote())
            num_missed = 0
            while not (await asyncio.wait([beat], timeout=_BEAT_S))[0]:
                num_missed += 1
                if num_missed >= (_MAX_MISSED_BEATS if self.info else _MAX_MISSED_WHILE_LOADING):
                    return f"has had no heartbeat for {num_missed * _BEAT_S:.0f} s"
            if error := beat.exception():
                return f"ended: {first_line(error)}"
            self._busy_s = beat.result()
            await self._wait_for_next_beat()

    async def _wait_for_next_beat(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_INTERVAL_S):
                await asyncio.sleep(_MIN_INTERVAL_S)
                await self._was_read.wait()
        self._was_read.clear()


async def drain(shards: Sequence[WorkerHandle], timeout_s: float) -> bool:
    """Call it after `Halt`. Returns whether all these workers went idle in time and can be kept."""
    with suppress(EyrieError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            # A leader's links stay open until the other shards have had its last message.
            await asyncio.gather(*(shard.wait_until_halted() for shard in shards))
            await asyncio.gather(*(shard.call("unlink") for shard in shards))
            return True
    return False


def _as_future(reference: Any) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(reference.future())
    future.add_done_callback(_ignore_exception)
    return future


def _ignore_exception(ended: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an exception that nobody needed to read."""
    if not ended.cancelled():
        ended.exception()
