"""Notices a pipeline that has stopped answering although its processes are alive."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import Batch, Command, EncodeImage, ImageEncoded, Result
from eyrie.cluster.topology import Address

_TICK_S = 1.0


@dataclass(frozen=True)
class TimeBudget:
    """The seconds allowed for work. They are far more than any healthy pipeline needs."""

    grace: float  # added once to every command
    per_token: float = 0.0
    per_token_pair: float = 0.0  # for each query and key in attention
    per_image_embedding: float = 0.0

    def of(self, command: Batch | EncodeImage) -> float:
        if isinstance(command, EncodeImage):
            return command.num_embeddings * self.per_image_embedding
        return sum(
            len(seq.token_ids) * (self.per_token + seq.end * self.per_token_pair)
            for seq in command.seqs
        )


@dataclass
class _Task:
    allowance: float
    due: float
    num_results_owed: int


class Watchdog:
    """Its clock counts its own ticks, so that a pause of the whole machine blames no worker."""

    def __init__(self, time_budget: TimeBudget, has_drafter: bool) -> None:
        self._time_budget, self._has_drafter = time_budget, has_drafter
        self._batches: dict[object, _Task] = {}
        self._images: dict[object, _Task] = {}
        self._now = 0.0

    def time_left(self, worker: Address) -> float:
        """The seconds until all the work that this worker may have is overdue."""
        tasks = self._images if worker.role == "encoder" else self._batches
        return max((task.due - self._now for task in tasks.values()), default=0.0)

    def start(self, command: Command) -> None:
        if isinstance(command, Batch):
            num_results = 2 if self._has_drafter and not command.defers_drafter else 1
            self._batches[command.id] = self._plan(command, self._batches, num_results)
        elif isinstance(command, EncodeImage):
            self._images[command.digest] = self._plan(command, self._images, 1)

    def end(self, result: Result) -> None:
        tasks = self._images if isinstance(result, ImageEncoded) else self._batches
        key = result.digest if isinstance(result, ImageEncoded) else result.batch_id
        tasks[key].num_results_owed -= 1
        if tasks[key].num_results_owed == 0:
            del tasks[key]

    def clear(self) -> None:
        self._batches, self._images = {}, {}

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self._now += _TICK_S
            for work, tasks in ("a batch", self._batches), ("an image", self._images):
                if any(task.due < self._now for task in tasks.values()):
                    raise WorkerLostError(f"{work} is overdue, so a worker has stalled")

    def _plan(
        self, command: Batch | EncodeImage, ahead: dict[object, _Task], num_results: int
    ) -> _Task:
        allowance = self._time_budget.of(command)
        wait = sum(task.allowance for task in ahead.values())
        return _Task(allowance, self._now + self._time_budget.grace + wait + allowance, num_results)
