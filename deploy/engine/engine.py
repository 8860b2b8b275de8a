"""The one path that every request takes, over HTTP or a handle, with or without Ray."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import BusyError, EyrieError, RequestError
from eyrie.deploy.api.protocol.bodies import BodyT, ChatBody, CompletionBody
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.engine.interleaving import interleave
from eyrie.deploy.engine.memory_budget import MemoryBudget, Reservation, count_bytes
from eyrie.deploy.engine.outputs import Choice, OutputProcessor
from eyrie.deploy.engine.replies import Reply
from eyrie.deploy.engine.request_log import RequestLogger, RequestStats

_QUEUE_FLAGS = "--max-num-seqs and --max-waiting-requests"
_PROMISE_S = 2

Read = Callable[[Reservation], Awaitable[BodyT]]  # it adds what it reads to the reservation


class Engine:
    def __init__(self, input_processor: InputProcessor, coordinator: Coordinator) -> None:
        self.input_processor, self.coordinator, self.request_logger = (
            input_processor,
            coordinator,
            RequestLogger(),
        )
        self._settings = input_processor.settings
        self.memory = MemoryBudget(self._settings.request_memory_bytes)
        self._num_admitting = 0
        self._promised: set[str] = set()  # choices that are admitted, and not yet in the queue

    async def admit(self, read: Read[ChatBody | CompletionBody]) -> OutputProcessor:
        """Every refusal is raised here, so that it is known before a response begins."""
        stats = RequestStats()
        with self.request_logger.noting_failure(stats):
            self.coordinator.check_health()
            async with self.receiving(read) as (body, reservation):
                admitted = await self.input_processor.admit(body, reservation.grow)
                reservation.resize(count_bytes(admitted.requests))
            if len(admitted.requests) > 1:
                self._check_room(len(admitted.requests))
            for index, request in enumerate(admitted.requests):
                request.id = f"{stats.id}-{index}"
                self.coordinator.scheduler.check(request)
            self._promise_places([request.id for request in admitted.requests])
            job = OutputProcessor(body, admitted, self.input_processor, stats)
            body.drop_prompt()
            return job

    async def stream(self, job: OutputProcessor) -> AsyncGenerator[Reply, None]:
        """The pieces of all its choices, as they come. Closing or cancelling this aborts them."""
        stats, num_open = job.stats, len(job.choices)
        stats.enqueue(requests := [choice.request for choice in job.choices])
        with (
            self.request_logger.noting_failure(stats),
            self.memory.reserve(count_bytes(requests)),
            self._timing_out(job),
        ):
            async with aclosing(interleave([self._follow(job, c) for c in job.choices])) as pieces:
                async for arrival in pieces:
                    piece = replace(arrival, usage=job.usage)  # others may have overtaken it
                    stats.deliver(piece.usage.completion_tokens)
                    num_open -= piece.finish_reason is not None
                    if not num_open:
                        break
                    yield piece
        self.request_logger.close(stats, "length" if piece.finish_reason == "length" else "stop")
        yield piece

    @asynccontextmanager
    async def receiving(self, read: Read[BodyT]) -> AsyncIterator[tuple[BodyT, Reservation]]:
        """Read a body, and hold a place in the queue while the caller tokenises it.

        A request that there is no room for is refused before it is read. It takes its place only
        afterwards, so that a slow upload keeps nobody out.
        """
        self._check_room(1)
        try:
            with self.memory.reserve() as reservation:
                async with asyncio.timeout(self._settings.request_timeout):
                    body = await read(reservation)
                    with self._taking_a_place():
                        yield body, reservation
        except TimeoutError:
            raise self._timeout_error() from None

    @contextmanager
    def _taking_a_place(self) -> Iterator[None]:
        self._check_room(1)
        self._num_admitting += 1
        try:
            yield
        finally:
            self._num_admitting -= 1

    async def _follow(self, job: OutputProcessor, choice: Choice) -> AsyncGenerator[Reply, None]:
        self._promised.discard(choice.request.id)
        updates = self.coordinator.generate(choice.request, lambda: choice.has_text)
        async with aclosing(updates):
            async for update in updates:
                if (piece := job.read(choice, update)).finish_reason:
                    break
                yield piece
        await job.check(choice, piece)
        yield piece

    def _promise_places(self, request_ids: list[str]) -> None:
        """They lapse, since a client may leave before its stream is ever started."""
        self._promised.update(request_ids)
        lapse = self._promised.difference_update
        asyncio.get_running_loop().call_later(_PROMISE_S, lapse, request_ids)

    def _check_room(self, num_choices: int) -> None:
        scheduler, limit = self.coordinator.scheduler, self._settings.max_open_requests
        if num_choices > limit:
            message = f"{num_choices} choices are wanted, but {_QUEUE_FLAGS} allow {limit}"
            raise RequestError(message, param="n")
        num_running = sum(not request.is_finished for request in scheduler.running)
        num_open = self._num_admitting + len(self._promised) + len(scheduler.waiting) + num_running
        if num_open + num_choices > limit:
            raise BusyError(
                f"the server has {num_open} requests, and {_QUEUE_FLAGS} allow {limit}; "
                "try again shortly"
            )

    @contextmanager
    def _timing_out(self, job: OutputProcessor) -> Iterator[None]:
        """By a timer, which fires even while a slow client keeps the stream suspended."""
        if (limit := self._settings.request_timeout) is None:
            yield
            return

        def abort() -> None:
            for choice in job.choices:
                self.coordinator.abort(choice.request, self._timeout_error())

        timer = asyncio.get_running_loop().call_later(limit - job.stats.age, abort)
        try:
            yield
        finally:
            timer.cancel()

    def _timeout_error(self) -> EyrieError:
        seconds = self._settings.request_timeout
        return EyrieError(f"the request took more than {seconds:g} s (--request-timeout)", 504)
