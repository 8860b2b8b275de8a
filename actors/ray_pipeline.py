"""Runs each worker as a Ray actor. Ray places and watches them; `Links` carries the steps."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from typing import Any, Self, cast

import psutil
import ray

from eyrie.actors.blueprint import Blueprint
from eyrie.actors.links import Links
from eyrie.actors.ray_worker import EyrieWorker
from eyrie.cluster.errors import StartupError, WorkerLostError
from eyrie.cluster.messages import Order, Report
from eyrie.cluster.scratch import make_scratch_folder
from eyrie.cluster.topology import COORDINATOR, Address, WorkerInfo, destination
from eyrie.models.errors import first_line

# OpenMP's default spin after each product would take the cores from the next worker in the ring.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "20000"}


class RayPipeline:
    """A `Pipeline` on the caller's node. Its actors end when the caller does."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.workers: Sequence[WorkerInfo] = []
        self._folder = make_scratch_folder(inside=ray.get_runtime_context().get_temp_dir())
        self._links = Links(self._folder, COORDINATOR)
        self._actors = {a: _start_actor(a, blueprint.cores_of(a)) for a in blueprint.addresses}
        self._lives: dict[asyncio.Future[Any], Address] = {}

    @classmethod
    async def start(cls, blueprint: Blueprint) -> Self:
        self = cls(blueprint)
        actors = self._actors.items()
        try:
            self.workers = await asyncio.gather(
                *(actor.load.remote(blueprint, self._folder) for _, actor in actors)
            )
        except ray.exceptions.RayError as error:
            self.close()
            raise StartupError(f"a worker failed to load: {_cause(error)}") from None
        for address, actor in actors:
            life = asyncio.wrap_future(actor.serve.remote().future())
            life.add_done_callback(lambda ended: ended.exception())  # `close` ends them unread
            self._lives[life] = address
        return self

    def send(self, order: Order) -> None:
        self._links.send(destination(order), order, {})

    async def receive(self) -> Report:
        report = asyncio.ensure_future(self._links.receive_async())
        try:
            await asyncio.wait([report, *self._lives], return_when=asyncio.FIRST_COMPLETED)
        finally:
            report.cancel()
        for life, address in self._lives.items():
            if life.done():
                raise WorkerLostError(f"the worker {address} ended: {_cause(life.exception())}")
        return cast(Report, report.result())

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self._links.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _start_actor(address: Address, pinned: frozenset[int] | None) -> Any:
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    # Workers take turns on the node's cores, so none reserves any.
    cores = psutil.cpu_count(logical=False) or 1
    cores = min(cores, int(node["Resources"].get("CPU", cores)), len(os.sched_getaffinity(0)))
    threads = len(pinned) if pinned else max(1, cores)
    actor_class: Any = ray.remote(EyrieWorker)
    return actor_class.options(
        num_cpus=0,
        max_restarts=0,  # a worker that was silently restarted would have an empty KV cache
        enable_task_events=False,
        scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            node_id, soft=False
        ),
        runtime_env={"env_vars": _SHORT_SPIN | {"OMP_NUM_THREADS": str(threads)}},
    ).remote(address, node_id)


def _cause(error: BaseException | None) -> str:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    return first_line(cause) if cause else "it returned"
