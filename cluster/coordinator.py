"""Runs the scheduler against a pipeline of workers, and recovers when a worker is lost."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import zip_longest
from typing import NoReturn

from eyrie.cluster.engine_messages import (
    AbortRequest,
    AddRequests,
    Failure,
    Grammar,
    NewRequest,
    RequestOutput,
)
from eyrie.cluster.errors import EyrieError, WorkerLostError
from eyrie.cluster.learning import LearnerStatus
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.logits_state import GrammarMatcher
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.cluster.scheduler.stats import SchedulerStats
from eyrie.cluster.topology import (
    DRAFTER,
    Address,
    Pipeline,
    WorkerInfo,
    WorkerStats,
    count_stage_devices,
)
from eyrie.cluster.watchdog import TimeBudget, Watchdog

logger = logging.getLogger(__name__)

_RECOVERY_ATTEMPTS = 3
_MIN_DRAIN_S = 10.0  # for a worker to finish the work that it has, and close its links
_MAX_LOAD_S, _LOAD_TICK_S = 900.0, 1.0
_NO_DEADLINES = TimeBudget(grace=math.inf)


@dataclass(frozen=True)
class CoordinatorStatus:
    """A snapshot for /metrics and /cluster."""

    epoch: int  # the number of recoveries so far
    unready_reason: str | None
    workers: Sequence[WorkerInfo]
    worker_stats: Mapping[Address, WorkerStats]
    stats: SchedulerStats
    num_running: int
    num_waiting: int
    num_awaiting_encoder: int  # of the running requests
    kv_cache_usage: float
    encoder_cache_bytes: int
    encoder_cache_pins: int
    speculation_speedup: float | None  # an estimate; None if the draft length is fixed
    learner: LearnerStatus | None


class Coordinator:
    """The front end calls `send`, and gets outputs through `on_outputs`.

    Create it on the running event loop. It owns the pipeline from then on.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        config: SchedulerConfig,
        time_budget: TimeBudget = _NO_DEADLINES,
        compile_grammar: Callable[[Grammar], GrammarMatcher] | None = None,
    ) -> None:
        self.pipeline, self.config, workers = pipeline, config, pipeline.workers
        has_drafter = any(worker.address == DRAFTER for worker in workers)
        self.scheduler = Scheduler(
            config,
            num_devices=count_stage_devices(workers),
            has_drafter=has_drafter,
            drafter_takes_images=any(worker.takes_image_embeddings for worker in workers),
        )
        self.on_outputs: Callable[[list[RequestOutput]], None] = lambda outputs: None
        self.learner_status: LearnerStatus | None = None  # set by whoever runs a learner
        self.epoch = 0
        self.unready_reason: str | None = None
        self._has_given_up = False
        self._compile_grammar = compile_grammar
        self._watchdog = Watchdog(time_budget, has_drafter)
        self._requests: dict[str, Request | None] = {}  # None while its grammar is being compiled
        self._compilations: set[asyncio.Task[None]] = set()
        self._supervisor = asyncio.create_task(self._supervise())

    def send(self, message: AddRequests | AbortRequest) -> None:
        match message:
            case AddRequests(requests, grammar):
                self._requests |= dict.fromkeys(new.id for new in requests)
                if grammar is None:
                    self._add(requests)
                else:
                    task = asyncio.create_task(self._compile_and_add(requests, grammar))
                    self._compilations.add(task)
                    task.add_done_callback(self._compilations.discard)
            case AbortRequest(request_id):
                if request := self._requests.pop(request_id, None):
                    self.scheduler.finish(request)
                    self._dispatch()

    def open_requests(self) -> Collection[str]:
        return self._requests.keys()

    def check_health(self) -> None:
        """Passes during a recovery, when requests only have to wait."""
        if self._has_given_up:
            raise WorkerLostError(str(self.unready_reason))

    def status(self) -> CoordinatorStatus:
        scheduler = self.scheduler
        return CoordinatorStatus(
            self.epoch,
            self.unready_reason,
            self.pipeline.workers,
            self.pipeline.worker_stats,
            deepcopy(scheduler.stats),
            len(scheduler.running),
            len(scheduler.waiting),
            sum(request.awaits_encoder_since is not None for request in scheduler.running),
            scheduler.kv_cache.num_held / self.config.num_pages,
            scheduler.encoder_cache.num_bytes,
            scheduler.encoder_cache.num_pins,
            controller.speedup if (controller := scheduler.draft_length_controller) else None,
            self.learner_status,
        )

    def close(self) -> None:
        self._give_up("the server is shutting down")
        self.pipeline.close()

    async def _compile_and_add(self, requests: list[NewRequest], grammar: Grammar) -> None:
        def compile_for_each() -> list[GrammarMatcher]:
            assert self._compile_grammar is not None
            matcher = self._compile_grammar(grammar)
            return [matcher.copy() for _ in requests]

        try:
            self._add(requests, await asyncio.to_thread(compile_for_each))
        except Exception as error:  # the front end has compiled this grammar too, so it is rare
            failure = Failure(f"the grammar could not be compiled: {error}")
            self._emit([RequestOutput(new.id, failure=failure) for new in requests])

    def _add(self, requests: list[NewRequest], matchers: Sequence[GrammarMatcher] = ()) -> None:
        for new, matcher in zip_longest(requests, matchers):
            if new.id not in self._requests:  # it was aborted while its grammar was compiled
                continue
            try:
                self.check_health()
                self.scheduler.add(request := Request.of(new, matcher))
                self._requests[new.id] = request
            except EyrieError as error:
                self._emit([RequestOutput(new.id, failure=Failure.of(error))])
        self._dispatch()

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
        tasks = [asyncio.create_task(task) for task in (self._listen(), self._watchdog.watch())]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except WorkerLostError as loss:
            return loss
        finally:
            for task in tasks:
                task.cancel()

    async def _listen(self) -> NoReturn:
        while True:
            result = await self.pipeline.receive()
            self._watchdog.end(result)
            self._emit(self.scheduler.apply(result))
            self._dispatch()

    async def _recover(self, loss: WorkerLostError) -> None:
        """Recovery preempts every request, which then runs again from the tokens that it has."""
        logger.warning("Recovering, since %s", loss)
        self.unready_reason, started = str(loss), time.monotonic()
        self._emit(self.scheduler.reset())
        addresses = [worker.address for worker in self.pipeline.workers]
        timeout_s = {a: max(_MIN_DRAIN_S, self._watchdog.time_left(a)) for a in addresses}
        self._watchdog.clear()
        for attempts_left in reversed(range(_RECOVERY_ATTEMPTS)):
            try:
                await self._recover_pipeline(timeout_s)
                break
            except TimeoutError:
                raise WorkerLostError("its replacement did not load in time") from None
            except WorkerLostError as error:
                if not attempts_left:
                    raise
                logger.warning("Recovering again, since %s", error)
        self.epoch, self.unready_reason = self.epoch + 1, None
        self.scheduler.num_devices = count_stage_devices(self.pipeline.workers)
        logger.warning("Serving again after %.0f s", time.monotonic() - started)
        self._dispatch()

    async def _recover_pipeline(self, timeout_s: Mapping[Address, float]) -> None:
        """The clock stops during a download, which may take hours and has time-outs of its own."""
        time_left_s = max(timeout_s.values()) + _MAX_LOAD_S
        recovery = asyncio.create_task(self.pipeline.recover(timeout_s))
        try:
            while not (await asyncio.wait([recovery], timeout=_LOAD_TICK_S))[0]:
                time_left_s -= 0 if self.pipeline.is_downloading else _LOAD_TICK_S
                if time_left_s <= 0:
                    raise TimeoutError
            recovery.result()
        finally:
            recovery.cancel()

    def _dispatch(self) -> None:
        if self.unready_reason is not None:
            return
        try:
            for command in self.scheduler.schedule():
                self._watchdog.start(command)
                self.pipeline.send(command)
            self._emit(self.scheduler.take_started())
        except Exception as error:  # a batch that was scheduled and not sent would never retire
            self._crash(error)

    def _emit(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if output.is_last:
                self._requests.pop(output.request_id, None)
        if outputs:
            self.on_outputs(outputs)

    def _crash(self, error: Exception) -> None:
        logger.error("the coordinator failed", exc_info=error)
        self._give_up(f"the coordinator failed: {error!r}")

    def _give_up(self, reason: str) -> None:
        self.unready_reason, self._has_given_up = reason, True
        self._supervisor.cancel()
        requests, failure = dict(self._requests), Failure.of(WorkerLostError(reason))
        # The front end is told first, since a scheduler that has crashed may raise again.
        self._emit([RequestOutput(request_id, failure=failure) for request_id in requests])
        for request in filter(None, requests.values()):
            self.scheduler.finish(request)
