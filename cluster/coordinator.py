"""Connects the scheduler to a pipeline of workers and to the requests' readers, on one loop."""

import asyncio
import logging
from collections.abc import AsyncGenerator

from eyrie.cluster.errors import EyrieError, WorkerLostError
from eyrie.cluster.request import Request
from eyrie.cluster.scheduler import Limits, Scheduler, Update
from eyrie.cluster.topology import DRAFTER, Pipeline, count_ring_devices

logger = logging.getLogger(__name__)

# Serve spends a millisecond or more on each piece of a stream, half of it on this very loop. So
# tokens gather between pieces, for longer among more streams. A first or last token never waits.
_SHORTEST_REST_S, _REST_FOR_EACH_STREAM_S, _LONGEST_REST_S = 0.05, 0.004, 0.25


class _Reader:
    """The updates that one request's reader has not yet taken."""

    def __init__(self) -> None:
        self._pile: list[Update] = []
        self._wakeup = asyncio.Event()
        self._is_resting = False

    def put(self, update: Update) -> None:
        self._pile.append(update)
        if update.finish_reason or update.error or not self._is_resting:
            self._wakeup.set()

    async def take(self) -> list[Update]:
        await self._wakeup.wait()
        self._wakeup.clear()
        pile, self._pile = self._pile, []
        return pile

    def rest(self, seconds: float) -> None:
        self._is_resting = True
        asyncio.get_running_loop().call_later(seconds, self._end_rest)

    def _end_rest(self) -> None:
        self._is_resting = False
        if self._pile:
            self._wakeup.set()


class Coordinator:
    """Create it on the running event loop. It owns the pipeline from then on."""

    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self.workers = pipeline.workers
        self.scheduler = Scheduler(
            limits,
            max_flights=count_ring_devices(self.workers),
            has_drafter=any(worker.address == DRAFTER for worker in self.workers),
            drafter_takes_images=any(worker.takes_image_rows for worker in self.workers),
        )
        self._pipeline = pipeline
        self._failure: str | None = None
        self._readers: dict[str, _Reader] = {}
        self._listener = asyncio.create_task(self._listen())

    def check_health(self) -> None:
        if self._failure is not None:
            raise WorkerLostError(self._failure)

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        """Yield the request's tokens, merging any that piled up. Closing this aborts it."""
        self.check_health()
        self.scheduler.add(request)
        reader = self._readers[request.id] = _Reader()
        try:
            self._dispatch()
            while True:
                pile = await reader.take()
                rest = _SHORTEST_REST_S + len(self.scheduler.running) * _REST_FOR_EACH_STREAM_S
                reader.rest(min(rest, _LONGEST_REST_S))
                last = next((update for update in pile if update.finish_reason), pile[-1])
                if token_ids := [token for update in pile for token in update.token_ids]:
                    yield Update(request.id, token_ids, last.finish_reason)
                if last.error:
                    raise last.error
                if last.finish_reason:
                    return
        finally:
            del self._readers[request.id]
            self.scheduler.finish(request)
            self._dispatch()

    def close(self) -> None:
        self._fail("the server is shutting down")
        self._listener.cancel()
        self._pipeline.close()

    async def _listen(self) -> None:
        try:
            while True:
                updates = self.scheduler.apply(await self._pipeline.receive())
                self._dispatch()
                for update in updates:
                    if reader := self._readers.get(update.request_id):
                        reader.put(update)
        except EyrieError as error:
            logger.error("%s", error)
            self._fail(str(error))
        except Exception as error:
            self._crash(error)

    def _dispatch(self) -> None:
        if self._failure is not None:
            return
        try:
            for order in self.scheduler.schedule():
                self._pipeline.send(order)
        except Exception as error:  # a batch that was scheduled and not sent would never land
            self._crash(error)

    def _crash(self, error: Exception) -> None:
        logger.error("the coordinator failed", exc_info=error)
        self._fail(f"the coordinator failed: {error!r}")

    def _fail(self, reason: str) -> None:
        self._failure = reason
        for request_id, reader in self._readers.items():
            reader.put(Update(request_id, [], error=WorkerLostError(reason)))
