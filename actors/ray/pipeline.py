"""Runs each worker as a Ray actor, and replaces lost ones. Steps travel over `Links`."""

import asyncio
import concurrent.futures
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import ray

from eyrie.actors.cpu_memory import HostMemory
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.ray.handle import WorkerHandle, drain
from eyrie.actors.ray.placement import WorkerPlacement, find_cpu_nodes
from eyrie.actors.ray.worker import find_location
from eyrie.actors.transport.links import Links
from eyrie.actors.transport.sockets import make_key
from eyrie.actors.warmup import warm_up
from eyrie.cluster.endpoints import LinkEndpoint, Location, plan_links, remove_folders
from eyrie.cluster.errors import StartupError, WorkerLostError
from eyrie.cluster.gpu_memory import GpuMemory
from eyrie.cluster.messages import Command, Halt, Result
from eyrie.cluster.placement import WorkerGroup
from eyrie.cluster.topology import COORDINATOR, Address, WorkerInfo, WorkerStats, destination
from eyrie.models.device import PADDED_SIZES

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CONNECT_TIMEOUT_S, _CLEANUP_TIMEOUT_S = 240, 2
_REPLACEMENT_TIMEOUT_S = 120  # open streams cannot wait for as long as a new node takes to start


class RayPipeline:
    """A `Pipeline`, once `start` and `load` have run. Its actors end when their creator does.

    Each recovery begins an epoch with new links, so no message from before it can arrive.
    """

    def __init__(self, plan: PipelinePlan, worker_placement: WorkerPlacement) -> None:
        self.workers: Sequence[WorkerInfo] = []
        self._plan, self._worker_placement, self._location = plan, worker_placement, find_location()
        self._handles: dict[Address, WorkerHandle] = {}
        self._locations: dict[Address, Location] = {}
        self._restarts = Counter[Address]()
        self._endpoints: dict[Address, LinkEndpoint] = {}
        self._downloading: set[Address] = set()

    @property
    def is_downloading(self) -> bool:
        return bool(self._downloading)

    @property
    def worker_stats(self) -> Mapping[Address, WorkerStats]:
        return {
            a: WorkerStats(m.read_busy_s(), self._restarts[a]) for a, m in self._handles.items()
        }

    def handle_of(self, address: Address) -> WorkerHandle:
        return self._handles[address]

    async def start(self) -> None:
        await self._worker_placement.wait()
        await self._for_each(self._start)

    async def replan(self, plan: PipelinePlan) -> None:
        """Call it before `load`, with a plan that differs only in the encoders' limits."""
        self._plan = plan
        await self._call_all("replan", plan)

    async def load(self) -> None:
        """No node starts to download until all are known to have room."""
        await asyncio.gather(*(self._check_node(group[0]) for group in self._groups_by_node()))
        await self._for_each(self._load)
        await self._link()

    async def measure(self) -> list[GpuMemory]:
        """Measure each GPU's memory. No batch may be in flight.

        The workers are halted first, since they answer no Ray call while they serve.
        """
        self._halt()
        memory = await self._call_all("measure")
        # Workers start CUDA as they are measured, so the last on a GPU sees the most in use.
        return [GpuMemory(gpu, *max(memory[a] for a in gpu)) for gpu in self._plan.gpus]

    async def measure_hosts(self, num_replicas: int) -> list[HostMemory]:
        """Measure each node's memory. Replicas are assumed to spread evenly over the nodes."""
        self._halt()
        memory, own = await self._call_all("measure"), await self._call_all("count_own_bytes")
        groups = self._groups_by_node()
        share = len(groups) / max(len(groups), len(find_cpu_nodes()))
        return [
            HostMemory(
                group,
                memory[group[0]].total_bytes,
                memory[group[0]].free_bytes,
                sum(own[address] for address in group),
                math.ceil(num_replicas * share),
            )
            for group in groups
        ]

    async def resize_caches(self, plan: PipelinePlan) -> None:
        """Call it after measuring, with a plan that differs only in the sizes of its caches."""
        self._plan = plan
        config = plan.scheduler_config
        await self._call_all("resize_kv", config.num_pages, config.num_states)
        await self._resume()

    async def recover(self, timeout_s: Mapping[Address, float]) -> None:
        """A stage's shards are replaced together, since a survivor may wait for ever in a sum."""

        async def restore(address: Address) -> None:
            shards = self._plan.shards_of(address)
            if await drain([self._handles[shard] for shard in shards], timeout_s[address]):
                return
            for shard in shards:
                logger.warning("Replacing the worker %s", shard)
                self._handles[shard].kill()
                self._restarts[shard] += 1
            await self._worker_placement.wait(_REPLACEMENT_TIMEOUT_S)
            await self._for_each(self._start, shards)
            await self._check_node(address)
            await self._for_each(self._load, shards)

        self._halt()
        await self._for_each(restore, [a for a in self._plan.addresses if not a.shard])
        await self._link()

    def send(self, command: Command) -> None:
        self._links.send(destination(command), command, {})

    async def receive(self) -> Result:
        result = asyncio.ensure_future(self._links.receive_async())
        serve_tasks = self._serve_tasks()
        try:
            while not any(task.done() for task in (result, *serve_tasks)):
                await asyncio.wait([result, *serve_tasks], return_when=asyncio.FIRST_COMPLETED)
                serve_tasks = self._serve_tasks()
        finally:
            result.cancel()
        for serve_task in serve_tasks:
            if serve_task.done():
                raise serve_task.exception() or WorkerLostError("a worker has stopped serving")
        return cast(Result, result.result())

    def close(self) -> None:
        self._halt()
        # Only a worker itself can remove its folder from another node.
        remote = [
            a
            for a, endpoint in self._endpoints.items()
            if endpoint.location.node != self._location.node
        ]
        concurrent.futures.wait(
            [self._handles[a].request_cleanup() for a in remote], _CLEANUP_TIMEOUT_S
        )
        for handle in self._handles.values():
            handle.kill()
        self._worker_placement.release()
        self._unlink()

    def _serve_tasks(self) -> list[asyncio.Task[None]]:
        """A shard that its leader has halted is left out, since the leader has the reason."""
        return [
            task
            for address, handle in self._handles.items()
            if (task := handle.serve_task)
            and not (address.shard and task.done() and not task.exception())
        ]

    async def _start(self, address: Address) -> None:
        cores, bundle = self._plan.cores_of(address), self._worker_placement.options(address)
        handle = self._handles[address] = WorkerHandle(
            address, bundle, len(cores) if cores else None
        )
        self._locations[address] = await handle.call("start", self._plan)

    async def _check_node(self, address: Address) -> None:
        await self._handles[address].call("check_node", self._sharing_node_with(address))

    async def _load(self, address: Address) -> None:
        handle = self._handles[address]
        self._downloading.add(address)
        try:
            await handle.call("fetch")
        finally:
            self._downloading.remove(address)
        handle.info = await handle.call("load")

    def _groups_by_node(self) -> set[WorkerGroup]:
        return set(map(self._sharing_node_with, self._plan.addresses))

    def _sharing_node_with(self, address: Address) -> WorkerGroup:
        node = self._locations[address].node
        return tuple(a for a in self._plan.addresses if self._locations[a].node == node)

    async def _link(self) -> None:
        earlier = list(self._endpoints.values())
        self._unlink()
        locations = {address: self._locations[address] for address in self._plan.addresses}
        is_spread = any(location.node != self._location.node for location in locations.values())
        key, links = make_key() if is_spread else None, plan_links(locations, self._plan.transport)
        inside = ray.get_runtime_context().get_temp_dir()
        self._links: Links = Links(COORDINATOR, self._location, key=key, inside=inside)
        self._endpoints = {COORDINATOR: self._links.endpoint}
        self._endpoints |= await self._call_all("listen", key, earlier)
        self._links.connect(self._endpoints)
        try:  # NCCL would wait for ever
            await asyncio.wait_for(
                self._call_all("connect", self._endpoints, links), _CONNECT_TIMEOUT_S
            )
        except TimeoutError:
            advice = "open the ports between their nodes, or try --tensor-transport socket"
            if self._plan.num_shards > 1:
                advice += "; for shards, see NCCL_DEBUG=INFO, or try NCCL_P2P_DISABLE=1"
            raise StartupError(
                f"the workers did not connect in {_CONNECT_TIMEOUT_S} s; {advice}"
            ) from None
        onward = {link.sender: link for link in links}
        infos = (self._handles[address].info for address in locations)
        self.workers = [replace(info, link=onward.get(info.address)) for info in infos if info]
        await self._resume()

    async def _resume(self) -> None:
        for handle in self._handles.values():
            handle.resume()
        if self._plan.gpus:  # CUDA graphs must be captured again for a new worker or a new KV cache
            await warm_up(self, self._plan.scheduler_config, PADDED_SIZES)

    def _halt(self) -> None:
        """Leaders pass it on, so that all the shards of a stage stop after the same batch."""
        for address, handle in self._handles.items():
            is_serving = handle.serve_task and not handle.serve_task.done()
            if is_serving and address in self._endpoints and not address.shard:
                self._links.send(address, Halt(), {})

    def _unlink(self) -> None:
        if self._endpoints:
            self._links.close()
        remove_folders(self._endpoints.values(), self._location)
        self._endpoints = {}

    async def _call_all(self, method: str, *arguments: object) -> dict[Address, Any]:
        return await self._for_each(lambda a: self._handles[a].call(method, *arguments))

    async def _for_each(
        self,
        job: Callable[[Address], Coroutine[Any, Any, T]],
        addresses: Sequence[Address] | None = None,
    ) -> dict[Address, T]:
        """Run the job for these workers at once, or for all. The first failure cancels the rest."""
        addresses = self._plan.addresses if addresses is None else addresses
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {a: group.create_task(job(a)) for a in addresses}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {address: task.result() for address, task in tasks.items()}
