"""The front end's side of the coordinator: sends add and abort messages, and collects outputs."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

import msgspec

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.engine_messages import AbortRequest, AddRequests, Failure, RequestOutput
from eyrie.cluster.errors import EyrieError

# Serve spends a millisecond or more on each chunk. So a stream's tokens gather between chunks, for
# a time in proportion to the number of other streams. The first text and last token never wait.
_INTERVAL_PER_STREAM_S, _MAX_INTERVAL_S = 0.008, 0.25


class CoordinatorClient:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._collectors: dict[str, _OutputCollector] = {}  # by the id of each unfinished request
        # Those that have had tokens, by whether they stream. A whole reply costs Serve one chunk,
        # so it delays no stream. Whole replies gather among themselves, to spare the event loop.
        self._decoding: dict[bool, set[_OutputCollector]] = {True: set(), False: set()}
        coordinator.on_outputs = self._receive

    @property
    def num_unfinished(self) -> int:
        return len(self._collectors)

    async def generate(
        self,
        message: AddRequests,
        has_text: Callable[[str], bool] = lambda request_id: True,
        is_streamed: bool = True,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Add the requests, and yield their outputs. Closing the generator aborts them.

        A request's tokens gather only once it `has_text`: its first token may be half a character.
        """
        request_ids = [request.id for request in message.requests]
        collector, num_left = _OutputCollector(request_ids), len(request_ids)
        self._collectors |= dict.fromkeys(request_ids, collector)
        peers = self._decoding[is_streamed]

        def interval_s() -> float:
            num_others = len(peers) - (collector in peers)
            return min(num_others * _INTERVAL_PER_STREAM_S, _MAX_INTERVAL_S)

        try:
            self._coordinator.send(message)
            while num_left:
                for output in await collector.take(interval_s):
                    if output.token_ids:
                        peers.add(collector)
                    if output.token_ids or output.scheduled:
                        yield output
                    if output.failure:
                        raise output.failure.as_error()
                    if output.token_ids and has_text(output.request_id):
                        collector.urgent_ids.discard(output.request_id)
                    num_left -= output.is_last
        finally:
            peers.discard(collector)
            for request_id in reversed(request_ids):  # or aborting one would start the next
                self.abort(request_id)

    def abort(self, request_id: str, error: EyrieError | None = None) -> None:
        """With an `error`, `generate` yields the tokens so far and then raises it."""
        if collector := self._collectors.pop(request_id, None):
            self._coordinator.send(AbortRequest(request_id))
            if error:
                collector.put(RequestOutput(request_id, failure=Failure.of(error)))

    def _receive(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if collector := self._collectors.get(output.request_id):
                collector.put(output)
                if output.is_last:
                    del self._collectors[output.request_id]


class _OutputCollector:
    """Holds the outputs of one API request until they are read, merged for each choice."""

    def __init__(self, request_ids: Iterable[str]) -> None:
        self.urgent_ids = set(request_ids)  # their outputs end an interval early
        self._outputs: dict[str, list[RequestOutput]] = {}
        self._is_ready = asyncio.Event()
        self._interval: asyncio.TimerHandle | None = None

    def put(self, output: RequestOutput) -> None:
        self._outputs.setdefault(output.request_id, []).append(output)
        if output.is_last or output.request_id in self.urgent_ids or not self._interval:
            self._is_ready.set()

    async def take(self, interval_s: Callable[[], float]) -> list[RequestOutput]:
        """Wait for outputs. Those that follow then gather for the interval."""
        await self._is_ready.wait()
        self._is_ready.clear()
        if self._interval:
            self._interval.cancel()
        loop, seconds = asyncio.get_running_loop(), interval_s()
        self._interval = loop.call_later(seconds, self._end_interval) if seconds else None
        outputs, self._outputs = self._outputs, {}
        return list(map(_merge, outputs.values()))

    def _end_interval(self) -> None:
        self._interval = None
        if self._outputs:
            self._is_ready.set()


def _merge(outputs: Sequence[RequestOutput]) -> RequestOutput:
    return msgspec.structs.replace(
        outputs[0],
        token_ids=[token_id for output in outputs for token_id in output.token_ids],
        token_info=[info for output in outputs for info in output.token_info],
        prompt_logprobs=[each for output in outputs for each in output.prompt_logprobs],
        finish_reason=outputs[-1].finish_reason,
        failure=outputs[-1].failure,
        encoder_wait_s=max(output.encoder_wait_s for output in outputs),
    )
