"""Runs every worker in this process, without Ray: for tests and for making training data."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from eyrie.actors.factory import load_worker
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.worker import Tensors, Worker
from eyrie.cluster.errors import StartupError, WorkerLostError
from eyrie.cluster.messages import Command, Message, Result
from eyrie.cluster.topology import COORDINATOR, Address, WorkerInfo, WorkerStats, destination


class LocalPipeline:
    """A `Pipeline` whose workers all run on one thread, so its stages have no shards."""

    is_downloading = False

    def __init__(self, plan: PipelinePlan) -> None:
        self._queue: deque[tuple[Address, Message, Tensors]] = deque()
        self._thread = ThreadPoolExecutor(1, "eyrie-workers")
        self._futures: asyncio.Queue[asyncio.Future[list[Result]]] = asyncio.Queue()
        self._results: deque[Result] = deque()
        loaded = [self._load(plan, address) for address in plan.addresses]
        self.workers: Sequence[WorkerInfo] = [info for _, info in loaded]
        self.by_address: dict[Address, Worker] = {info.address: worker for worker, info in loaded}

    @property
    def worker_stats(self) -> Mapping[Address, WorkerStats]:
        return {}

    def run(self, command: Command) -> list[Result]:
        """Carry out a command, and every message that follows from it, on the calling thread."""
        self._post(destination(command), command, {})
        results = []
        while self._queue:
            address, message, tensors = self._queue.popleft()
            if address == COORDINATOR:
                results.append(cast(Result, message))
            else:
                self.by_address[address].handle(message, tensors)
        return results

    def send(self, command: Command) -> None:
        self._futures.put_nowait(asyncio.wrap_future(self._thread.submit(self.run, command)))

    async def receive(self) -> Result:
        while not self._results:
            try:
                self._results += await (await self._futures.get())
            except Exception as error:
                raise WorkerLostError(f"a worker failed: {error!r}") from error
        return self._results.popleft()

    async def recover(self, timeout_s: Mapping[Address, float]) -> None:
        raise StartupError("workers in one process cannot be replaced")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _load(self, plan: PipelinePlan, address: Address) -> tuple[Worker, WorkerInfo]:
        return load_worker(plan, address, "local", self._post, defer=lambda job: job())

    def _post(self, to: Address, message: Message, tensors: Tensors) -> None:
        self._queue.append((to, message, tensors))
