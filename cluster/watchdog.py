"""Notices a pipeline that has stopped answering, although its processes live."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import Batch, Encode, Encoded, Order, Report
from eyrie.cluster.topology import Address

_TICK_S = 1.0


@dataclass(frozen=True)
class Pace:
    """In seconds: far slower than any healthy pipeline."""

    grace: float  # for any order, on top of the rest
    a_token: float = 0.0
    a_pair_of_tokens: float = 0.0  # one of which attends to the other
    an_image_row: float = 0.0

    def of(self, order: Batch | Encode) -> float:
        if isinstance(order, Encode):
            return order.num_rows * self.an_image_row
        return sum(
            len(row.token_ids) * (self.a_token + row.end * self.a_pair_of_tokens)
            for row in order.rows
        )


@dataclass
class _Task:
    allowance: float
    due: float
    num_reports_owed: int


class Deadlines:
    """Its clock counts its own ticks, so a pause of the whole machine is blamed on no worker."""

    def __init__(self, pace: Pace, has_drafter: bool) -> None:
        self._pace, self._has_drafter = pace, has_drafter
        self._batches: dict[object, _Task] = {}
        self._images: dict[object, _Task] = {}
        self._now = 0.0

    def time_left(self, worker: Address) -> float:
        """Until all that it may be working on is due."""
        tasks = self._images if worker.role == "encoder" else self._batches
        return max((task.due - self._now for task in tasks.values()), default=0.0)

    def start(self, order: Order) -> None:
        if isinstance(order, Batch):
            self._batches[order.id] = self._plan(order, self._batches, 1 + self._has_drafter)
        elif isinstance(order, Encode):
            self._images[order.digest] = self._plan(order, self._images, 1)

    def end(self, report: Report) -> None:
        tasks = self._images if isinstance(report, Encoded) else self._batches
        key = report.digest if isinstance(report, Encoded) else report.batch_id
        tasks[key].num_reports_owed -= 1
        if tasks[key].num_reports_owed == 0:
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

    def _plan(self, order: Batch | Encode, ahead: dict[object, _Task], num_reports: int) -> _Task:
        allowance = self._pace.of(order)
        wait = sum(task.allowance for task in ahead.values())
        return _Task(allowance, self._now + self._pace.grace + wait + allowance, num_reports)
