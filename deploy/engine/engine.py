"""The path of every request, over HTTP or a handle: queue limits, timeouts and streaming."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import TypeVar

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import BusyError, EyrieError, RequestError
from eyrie.deploy.engine.coordinator_client import CoordinatorClient
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.engine.memory_budget import MemoryBudget, Reservation
from eyrie.deploy.engine.outputs import OutputProcessor
from eyrie.deploy.engine.replies import ChoiceOutput
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.engine.request_log import RequestLogger, current_stats

_QUEUE_FLAGS = "--max-num-seqs and --max-waiting-requests"
_HOLD_S = 2

T = TypeVar("T")
Read = Callable[[Reservation], Awaitable[T]]  # reads a body, and adds its size to the reservation


class Engine:
    def __init__(self, input_processor: InputProcessor, coordinator: Coordinator) -> None:
        self.input_processor, self.coordinator = input_processor, coordinator
        self._client, self._settings = CoordinatorClient(coordinator), input_processor.settings
        self.request_logger = RequestLogger()
        self.memory = MemoryBudget(self._settings.request_memory_bytes)
        self.num_admitting = 0
        self._held_ids: set[str] = set()  # choices that are admitted, but not yet streamed

    async def admit(self, read: Read[GenerateRequest]) -> OutputProcessor:
        """Read and check a request. Every refusal is raised here, before a response begins."""
        stats = current_stats()
        with self.request_logger.logging_failure(stats):
            self.coordinator.check_health()
            async with self.receiving(read) as (request, reservation):
                processed = await self.input_processor.process(request, stats.id, reservation.grow)
                choices = processed.message.requests
                reservation.resize(self.memory.count_bytes(choices))
            if len(choices) > 1:
                self._check_room(len(choices))
            for new in choices:
                self.coordinator.config.check_fits(len(new.token_ids) + new.max_tokens, new.images)
            self._hold_places([new.id for new in choices])
            return OutputProcessor(request, processed, self.input_processor, stats)

    async def stream(self, processor: OutputProcessor) -> AsyncGenerator[ChoiceOutput, None]:
        """Run an admitted request. Closing or cancelling the generator aborts it."""
        stats, choices = processor.stats, processor.message.requests
        stats.record_admission(choices)
        self._held_ids.difference_update(new.id for new in choices)
        with (
            self.request_logger.logging_failure(stats),
            self.memory.holding(choices),
            self._timing_out(processor),
        ):
            async with aclosing(
                self._client.generate(
                    processor.message, processor.has_events, processor.is_streamed
                )
            ) as outputs:
                async for output in outputs:
                    stats.record_waits(output)
                    if processor.must_echo(output):
                        yield await asyncio.to_thread(processor.echo, output)
                    if (item := processor.process(output)) is None:
                        continue
                    if item.finish_reason:
                        self._client.abort(output.request_id)  # in case it met a stop string
                        await processor.validate(output.request_id, item)
                        if processor.is_finished:
                            break
                    yield item
        assert item is not None
        self.request_logger.log(stats, "length" if item.finish_reason == "length" else "stop")
        yield item

    @asynccontextmanager
    async def receiving(self, read: Read[T]) -> AsyncIterator[tuple[T, Reservation]]:
        """Read a body, and hold a place in the queue while the caller tokenises it.

        If the queue is full, the request is refused before it is read. It takes its place only
        after it is read, so that a slow upload keeps nobody out.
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
        self.num_admitting += 1
        try:
            yield
        finally:
            self.num_admitting -= 1

    def _hold_places(self, request_ids: list[str]) -> None:
        """The places expire, since a client may leave before its stream is ever started."""
        self._held_ids.update(request_ids)
        lapse = self._held_ids.difference_update
        asyncio.get_running_loop().call_later(_HOLD_S, lapse, request_ids)

    def _check_room(self, num_choices: int) -> None:
        limit = self._settings.max_open_requests
        if num_choices > limit:
            message = f"{num_choices} choices are wanted, but {_QUEUE_FLAGS} allow {limit}"
            raise RequestError(message, param="n")
        num_open = self.num_admitting + len(self._held_ids) + self._client.num_unfinished
        if num_open + num_choices > limit:
            raise BusyError(
                f"the server has {num_open} requests, and {_QUEUE_FLAGS} allow {limit}; "
                "try again shortly"
            )

    @contextmanager
    def _timing_out(self, processor: OutputProcessor) -> Iterator[None]:
        """Uses a timer, which fires even while a slow client keeps the stream suspended."""
        if (limit := self._settings.request_timeout) is None:
            yield
            return

        def abort() -> None:
            for new in processor.message.requests:
                self._client.abort(new.id, self._timeout_error())

        timer = asyncio.get_running_loop().call_later(limit - processor.stats.age, abort)
        try:
            yield
        finally:
            timer.cancel()

    def _timeout_error(self) -> EyrieError:
        seconds = self._settings.request_timeout
        return EyrieError(f"the request took more than {seconds:g} s (--request-timeout)", 504)
