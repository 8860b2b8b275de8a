"""The one path that every request takes, over HTTP or a handle, with or without Ray."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.errors import BusyError, EyrieError
from eyrie.cluster.request import Request
from eyrie.deploy.admission import Admission
from eyrie.deploy.replies import Reply, Usage
from eyrie.deploy.schema import ChatBody, CompletionBody
from eyrie.deploy.transcript import Transcript
from eyrie.deploy.visits import Visit, VisitBook

Body = ChatBody | CompletionBody


@dataclass(frozen=True)
class Job:
    """A request that has passed every check. It holds nothing until it is streamed."""

    body: Body
    request: Request
    transcript: Transcript
    visit: Visit


class Engine:
    def __init__(self, admission: Admission, coordinator: Coordinator) -> None:
        self.admission, self.coordinator, self.visits = admission, coordinator, VisitBook()
        self._settings = admission.settings
        self._num_admitting = 0

    async def admit(self, read: Callable[[], Awaitable[Body]]) -> Job:
        """Every refusal is raised here, so that it is known before a response begins.

        A request that there is no room for is refused before its body is `read`.
        """
        visit = Visit()
        with self.visits.noting_failure(visit), self._taking_a_place():
            self.coordinator.check_health()
            try:
                async with asyncio.timeout(self._settings.request_timeout):
                    body = await read()
                    request = await self.admission.admit(body)
            except TimeoutError:
                raise self._timeout_error() from None
            request.id = visit.id
            self.coordinator.scheduler.check(request)
        transcript = Transcript(
            self.admission.prompts.tokenizer,
            body.stop,
            silent_ids=request.stop_token_ids,
            preceding_ids=request.token_ids if isinstance(body, CompletionBody) else (),
        )
        return Job(body, request, transcript, visit)

    async def stream(self, job: Job) -> AsyncGenerator[Reply, None]:
        """Closing or cancelling this aborts the request."""
        request, transcript, visit, num_tokens = job.request, job.transcript, job.visit, 0
        visit.enqueue(request)
        has_text = False
        with self.visits.noting_failure(visit), self._timing_out(job):
            async with aclosing(self.coordinator.generate(request, lambda: has_text)) as updates:
                async for update in updates:
                    is_last = bool(update.finish_reason)
                    text, token_ids = transcript.extend(update.token_ids, is_last)
                    num_tokens, has_text = num_tokens + len(token_ids), has_text or bool(text)
                    visit.deliver(num_tokens)
                    usage = Usage(request.num_prompt_tokens, num_tokens, request.num_cached_tokens)
                    if transcript.is_stopped or is_last:
                        break
                    yield Reply(text, token_ids, None, usage)
        finish_reason = "stop" if transcript.is_stopped else update.finish_reason
        self.visits.close(visit, str(finish_reason))
        yield Reply(text, token_ids, finish_reason, usage)

    @contextmanager
    def _taking_a_place(self) -> Iterator[None]:
        scheduler = self.coordinator.scheduler
        num_running = sum(not request.is_finished for request in scheduler.running)
        num_open = self._num_admitting + len(scheduler.waiting) + num_running
        if num_open >= self._settings.max_open_requests:
            raise BusyError(
                f"the server has {num_open} requests, all that --max-num-seqs and "
                "--max-waiting-requests allow; try again shortly"
            )
        self._num_admitting += 1
        try:
            yield
        finally:
            self._num_admitting -= 1

    @contextmanager
    def _timing_out(self, job: Job) -> Iterator[None]:
        """By a timer, which fires even while a slow client keeps the stream suspended."""
        if (limit := self._settings.request_timeout) is None:
            yield
            return
        timer = asyncio.get_running_loop().call_later(
            limit - job.visit.age, self.coordinator.abort, job.request, self._timeout_error()
        )
        try:
            yield
        finally:
            timer.cancel()

    def _timeout_error(self) -> EyrieError:
        seconds = self._settings.request_timeout
        return EyrieError(f"the request took more than {seconds:g} s (--request-timeout)", 504)
