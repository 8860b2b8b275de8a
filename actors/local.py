"""Runs every worker in this process, without Ray: for tests and for making training data."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from eyrie.actors.factory import load_worker
from eyrie.actors.plan import Blueprint
from eyrie.actors.worker import Tensors, Worker
from eyrie.cluster.errors import StartupError, WorkerLostError
from eyrie.cluster.messages import Message, Order, Report
from eyrie.cluster.topology import COORDINATOR, Address, Vitals, WorkerInfo, destination


class LocalPipeline:
    """A `Pipeline` whose workers take turns on one thread."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._mail: deque[tuple[Address, Message, Tensors]] = deque()
        self._thread = ThreadPoolExecutor(1, "eyrie-workers")
        self._results: asyncio.Queue[asyncio.Future[list[Report]]] = asyncio.Queue()
        self._reports: deque[Report] = deque()
        loaded = [
            load_worker(blueprint, address, "local", self._post, defer=lambda job: job())
            for address in blueprint.addresses
        ]
        self.workers: Sequence[WorkerInfo] = [info for _, info in loaded]
        self.by_address: dict[Address, Worker] = {info.address: worker for worker, info in loaded}

    @property
    def vitals(self) -> Mapping[Address, Vitals]:
        return {}

    def run(self, order: Order) -> list[Report]:
        """Carry out an order and all that follows from it, on the calling thread."""
        self._post(destination(order), order, {})
        reports = []
        while self._mail:
            address, message, tensors = self._mail.popleft()
            if address == COORDINATOR:
                reports.append(cast(Report, message))
            else:
                self.by_address[address].handle(message, tensors)
        return reports

    def send(self, order: Order) -> None:
        self._results.put_nowait(asyncio.wrap_future(self._thread.submit(self.run, order)))

    async def receive(self) -> Report:
        while not self._reports:
            try:
                self._reports += await (await self._results.get())
            except Exception as error:
                raise WorkerLostError(f"a worker failed: {error!r}") from error
        return self._reports.popleft()

    async def recover(self, patience_s: Mapping[Address, float]) -> None:
        raise StartupError("workers in one process cannot be replaced")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _post(self, to: Address, message: Message, tensors: Tensors) -> None:
        self._mail.append((to, message, tensors))
