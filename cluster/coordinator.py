"""Connects the scheduler to a pipeline of workers and to the requests' readers, on one loop."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import NoReturn

from eyrie.cluster.errors import EyrieError, WorkerLostError
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler, SchedulerConfig, Update
from eyrie.cluster.topology import DRAFTER, Pipeline, count_stage_devices
from eyrie.cluster.watchdog import TimeBudget, Watchdog

logger = logging.getLogger(__name__)

# Serve spends a millisecond or more on each piece of a stream, half of it on this very loop. So
# tokens gather between pieces, for longer among more streams. A first or last token never waits.
_SHORTEST_REST_S, _REST_FOR_EACH_STREAM_S, _LONGEST_REST_S = 0.05, 0.004, 0.25
_RECOVERY_ATTEMPTS = 3
_LEAST_PATIENCE_S = 10.0  # with a worker that is to finish what it has, and let go of its links
_LONGEST_LOAD_S = 900.0
_NO_HURRY = TimeBudget(grace=math.inf)


class _Reader:
    """The updates that one request's reader has not yet taken."""

    def __init__(self) -> None:
        self._pile: list[Update] = []
        self._wakeup = asyncio.Event()
        self._is_resting = False

    def put(self, update: Update) -> None:
        self._pile.append(update)
        if update.is_last or not self._is_resting:
            self._wakeup.set()

    async def take(self) -> list[Update]:
        await self._wakeup.wait()
        self._wakeup.clear()
        pile, self._pile = self._pile, []
        return pile

    def rest(self, seconds: float) -> None:
        self._is_resting = True
        asyncio.get_running_loop().call_later(seconds, self.end_rest)

    def end_rest(self) -> None:
        self._is_resting = False
        if self._pile:
            self._wakeup.set()


class Coordinator:
    """Create it on the running event loop. It owns the pipeline from then on."""

    def __init__(
        self,
        pipeline: Pipeline,
        scheduler_config: SchedulerConfig,
        time_budget: TimeBudget = _NO_HURRY,
    ) -> None:
        self.pipeline, workers = pipeline, pipeline.workers
        has_drafter = any(worker.address == DRAFTER for worker in workers)
        self.scheduler = Scheduler(
            scheduler_config,
            num_devices=count_stage_devices(workers),
            has_drafter=has_drafter,
            drafter_takes_images=any(worker.takes_image_embeddings for worker in workers),
        )
        self.epoch = 0
        self.unready_reason: str | None = None  # why it is not serving at the moment
        self._has_given_up = False
        self._watchdog = Watchdog(time_budget, has_drafter)
        self._readers: dict[str, _Reader] = {}
        self._supervisor = asyncio.create_task(self._supervise())

    def check_health(self) -> None:
        """It passes during a recovery, when requests only have to wait."""
        if self._has_given_up:
            raise WorkerLostError(str(self.unready_reason))

    async def generate(
        self, request: Request, has_text: Callable[[], bool] = lambda: True
    ) -> AsyncGenerator[Update, None]:
        """Yield the request's tokens, merging any that piled up. Closing this aborts it.

        None waits until the reader `has_text`: a first token may be only part of a character.
        """
        self.check_health()
        self.scheduler.add(request)
        reader = self._readers[request.id] = _Reader()
        try:
            self._dispatch()
            while True:
                pile = await reader.take()
                rest = _SHORTEST_REST_S + len(self.scheduler.running) * _REST_FOR_EACH_STREAM_S
                reader.rest(min(rest, _LONGEST_REST_S))
                last = next((update for update in pile if update.is_last), pile[-1])
                if token_ids := [token for update in pile for token in update.token_ids]:
                    yield Update(request.id, token_ids, last.finish_reason)
                if not has_text():
                    reader.end_rest()
                if last.error:
                    raise last.error
                if last.finish_reason:
                    return
        finally:
            del self._readers[request.id]
            self.scheduler.finish(request)
            self._dispatch()

    def abort(self, request: Request, error: EyrieError) -> None:
        """Its reader gets the tokens so far, and then the error."""
        if request.id in self._readers and not request.is_finished:
            self.scheduler.finish(request)
            self._tell([Update(request.id, [], error=error)])
            self._dispatch()

    def close(self) -> None:
        self._give_up("the server is shutting down")
        self.pipeline.close()

    async def _supervise(self) -> None:
        try:
            while True:
                await self._recover(await self._serve_until_loss())
        except EyrieError as error:
            logger.error("Giving up: %s", error)
            self._give_up(f"{self.unready_reason}, and {error}")
        except Exception as error:
            self._crash(error)

    async def _serve_until_loss(self) -> WorkerLostError:
        duties = [asyncio.create_task(duty) for duty in (self._listen(), self._watchdog.watch())]
        try:
            ended, _ = await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except WorkerLostError as loss:
            return loss
        finally:
            for duty in duties:
                duty.cancel()

    async def _listen(self) -> NoReturn:
        while True:
            result = await self.pipeline.receive()
            self._watchdog.end(result)
            self._tell(self.scheduler.apply(result))
            self._dispatch()

    async def _recover(self, loss: WorkerLostError) -> None:
        """Recovery is preemption: every request runs again from its prompt and its tokens."""
        logger.warning("Recovering, since %s", loss)
        self.unready_reason, started = str(loss), time.monotonic()
        self._tell(self.scheduler.reset())
        addresses = [worker.address for worker in self.pipeline.workers]
        timeout_s = {a: max(_LEAST_PATIENCE_S, self._watchdog.time_left(a)) for a in addresses}
        self._watchdog.clear()
        for attempts_left in reversed(range(_RECOVERY_ATTEMPTS)):
            try:
                async with asyncio.timeout(max(timeout_s.values()) + _LONGEST_LOAD_S):
                    await self.pipeline.recover(timeout_s)
                break
            except TimeoutError:
                raise WorkerLostError("its replacement did not load in time") from None
            except WorkerLostError as error:
                if not attempts_left:
                    raise
                logger.warning("Recovering anew, since %s", error)
        self.epoch, self.unready_reason = self.epoch + 1, None
        self.scheduler.num_devices = count_stage_devices(self.pipeline.workers)
        logger.warning("Serving again after %.0f s", time.monotonic() - started)
        self._dispatch()

    def _dispatch(self) -> None:
        if self.unready_reason is not None:
            return
        try:
            for command in self.scheduler.schedule():
                self._watchdog.start(command)
                self.pipeline.send(command)
        except Exception as error:  # a batch that was scheduled and not sent would never land
            self._crash(error)

    def _tell(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if reader := self._readers.get(update.request_id):
                reader.put(update)

    def _crash(self, error: Exception) -> None:
        logger.error("the coordinator failed", exc_info=error)
        self._give_up(f"the coordinator failed: {error!r}")

    def _give_up(self, reason: str) -> None:
        self.unready_reason, self._has_given_up = reason, True
        self._supervisor.cancel()
        self._tell(Update(key, [], error=WorkerLostError(reason)) for key in self._readers)
