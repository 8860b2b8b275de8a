"""Notices a pipeline that has stopped answering, although its processes live."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import Batch, Encode, Encoded, Order, Proposal, Report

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


class _Task(NamedTuple):
    allowance: float
    due: float


class Deadlines:
    """Its clock counts its own ticks, so a pause of the whole machine is blamed on no worker."""

    def __init__(self, pace: Pace, has_drafter: bool) -> None:
        self._pace, self._has_drafter = pace, has_drafter
        self._tasks: dict[int | bytes, _Task] = {}
        self._now = 0.0

    @property
    def time_left(self) -> float:
        """Until everything that was ordered is due."""
        return max((task.due - self._now for task in self._tasks.values()), default=0.0)

    def start(self, order: Order) -> None:
        """It may have to wait for all that was ordered before it."""
        if isinstance(order, Batch | Encode):
            allowance = self._pace.of(order)
            ahead = sum(task.allowance for task in self._tasks.values())
            key = order.id if isinstance(order, Batch) else order.digest
            self._tasks[key] = _Task(allowance, self._now + self._pace.grace + ahead + allowance)

    def end(self, report: Report) -> None:
        if isinstance(report, Encoded):
            del self._tasks[report.digest]
        elif isinstance(report, Proposal) or not self._has_drafter:
            del self._tasks[report.batch_id]

    def clear(self) -> None:
        self._tasks.clear()

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self._now += _TICK_S
            for key, task in self._tasks.items():
                if task.due < self._now:
                    work = "a batch" if isinstance(key, int) else "an image"
                    raise WorkerLostError(f"{work} is overdue, so a worker has stalled")
