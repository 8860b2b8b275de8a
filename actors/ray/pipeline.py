"""Runs each worker as a Ray actor, and replaces those that are lost. `Links` carries the steps."""

import asyncio
import concurrent.futures
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import ray

from eyrie.actors.cpu_memory import HostMemory
from eyrie.actors.plan import Blueprint
from eyrie.actors.ray.handle import Member
from eyrie.actors.ray.placement import Seating, find_cpu_nodes
from eyrie.actors.ray.worker import find_site
from eyrie.actors.transport.links import Links
from eyrie.actors.transport.sockets import make_key
from eyrie.actors.warmup import rehearse
from eyrie.cluster.endpoints import Contact, Site, lay_links, remove_folders
from eyrie.cluster.errors import StartupError, WorkerLostError
from eyrie.cluster.gpu_memory import CardMemory
from eyrie.cluster.messages import Halt, Order, Report
from eyrie.cluster.topology import COORDINATOR, Address, Vitals, WorkerInfo, destination
from eyrie.models.device import PADDED_SIZES

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CONNECTING_S, _FAREWELL_S = 120, 2
_RESEATING_S = 120  # open streams are waiting, and cannot for as long as a new node takes


class RayPipeline:
    """A `Pipeline`, once `settle` and `load` have run. Its actors end when the caller does.

    Each epoch has new links, so no message can pass from one to the next.
    """

    def __init__(self, blueprint: Blueprint, seating: Seating) -> None:
        self.workers: Sequence[WorkerInfo] = []
        self._blueprint, self._seating, self._site = blueprint, seating, find_site()
        self._members: dict[Address, Member] = {}
        self._sites: dict[Address, Site] = {}
        self._restarts = Counter[Address]()
        self._contacts: dict[Address, Contact] = {}

    @property
    def vitals(self) -> Mapping[Address, Vitals]:
        return {a: Vitals(m.read_busy_s(), self._restarts[a]) for a, m in self._members.items()}

    async def settle(self) -> None:
        await self._seating.wait()
        await self._for_each(self._start)

    async def load(self) -> None:
        await self._for_each(self._load)
        await self._link()

    async def measure(self) -> list[CardMemory]:
        """Halts the workers, which answer no call while they serve. Nothing may be in flight."""
        self._halt()
        memory = await self._call_all("measure")
        # Workers start CUDA as they are measured, so the last on a card sees the most in use.
        return [CardMemory(card, *max(memory[a] for a in card)) for card in self._blueprint.cards]

    async def measure_hosts(self, num_replicas: int) -> list[HostMemory]:
        """As `measure`, for workers on CPUs. Replicas are taken to spread evenly over the nodes."""
        self._halt()
        memory, own = await self._call_all("measure"), await self._call_all("count_own_bytes")
        nodes = {address: self._sites[address].node for address in self._blueprint.addresses}
        parties = {tuple(a for a in nodes if nodes[a] == node) for node in nodes.values()}
        share = len(parties) / max(len(parties), len(find_cpu_nodes()))
        return [
            HostMemory(
                party,
                memory[party[0]].total_bytes,
                memory[party[0]].free_bytes,
                sum(own[address] for address in party),
                math.ceil(num_replicas * share),
            )
            for party in parties
        ]

    async def refit(self, blueprint: Blueprint) -> None:
        """After measuring: to one that differs only in the sizes of its caches."""
        self._blueprint = blueprint
        await self._call_all("resize_kv", blueprint.limits.num_pages)
        await self._resume()

    async def recover(self, patience_s: Mapping[Address, float]) -> None:
        async def restore(address: Address) -> None:
            if await self._members[address].stand_down(patience_s[address]):
                return
            logger.warning("Replacing the worker %s", address)
            self._members[address].kill()
            self._restarts[address] += 1
            await self._seating.wait(_RESEATING_S)
            await self._start(address)
            await self._load(address)

        self._halt()
        await self._for_each(restore)
        await self._link()

    def send(self, order: Order) -> None:
        self._links.send(destination(order), order, {})

    async def receive(self) -> Report:
        report = asyncio.ensure_future(self._links.receive_async())
        shifts = [member.shift for member in self._members.values() if member.shift]
        try:
            await asyncio.wait([report, *shifts], return_when=asyncio.FIRST_COMPLETED)
        finally:
            report.cancel()
        for shift in shifts:
            if shift.done():
                raise shift.exception() or WorkerLostError("a worker has stopped serving")
        return cast(Report, report.result())

    def close(self) -> None:
        self._halt()
        # Only a worker itself can remove its folder from another node.
        far = [a for a, contact in self._contacts.items() if contact.site.node != self._site.node]
        concurrent.futures.wait([self._members[a].say_farewell() for a in far], _FAREWELL_S)
        for member in self._members.values():
            member.kill()
        self._seating.release()
        self._unlink()

    async def _start(self, address: Address) -> None:
        cores, seat = self._blueprint.cores_of(address), self._seating.options(address)
        member = self._members[address] = Member(address, seat, len(cores) if cores else None)
        self._sites[address] = await member.call("settle", self._blueprint)

    async def _load(self, address: Address) -> None:
        member = self._members[address]
        member.info = await member.call("load", self._site.node)

    async def _link(self) -> None:
        earlier = list(self._contacts.values())
        self._unlink()
        sites = {address: self._sites[address] for address in self._blueprint.addresses}
        is_spread = any(site.node != self._site.node for site in sites.values())
        key, links = make_key() if is_spread else None, lay_links(sites, self._blueprint.transport)
        inside = ray.get_runtime_context().get_temp_dir()
        self._links: Links = Links(COORDINATOR, self._site, key=key, inside=inside)
        self._contacts = {COORDINATOR: self._links.contact}
        self._contacts |= await self._call_all("listen", key, earlier)
        self._links.connect(self._contacts)
        try:  # NCCL would wait for ever
            await asyncio.wait_for(self._call_all("connect", self._contacts, links), _CONNECTING_S)
        except TimeoutError:
            raise StartupError(
                f"the workers did not connect in {_CONNECTING_S} s; open the ports between their "
                "nodes, or try --tensor-transport socket"
            ) from None
        onward = {link.sender: link for link in links}
        infos = (self._members[address].info for address in sites)
        self.workers = [replace(info, link=onward.get(info.address)) for info in infos if info]
        await self._resume()

    async def _resume(self) -> None:
        for member in self._members.values():
            member.resume()
        if self._blueprint.cards:  # a new worker has no graphs, and nor has a new pool
            await rehearse(self, self._blueprint.limits, PADDED_SIZES)

    def _halt(self) -> None:
        for address, member in self._members.items():
            if member.shift and not member.shift.done() and address in self._contacts:
                self._links.send(address, Halt(), {})

    def _unlink(self) -> None:
        if self._contacts:
            self._links.close()
        remove_folders(self._contacts.values(), self._site)
        self._contacts = {}

    async def _call_all(self, method: str, *arguments: object) -> dict[Address, Any]:
        return await self._for_each(lambda a: self._members[a].call(method, *arguments))

    async def _for_each(self, job: Callable[[Address], Awaitable[T]]) -> dict[Address, T]:
        """All at once. The first to fail ends the rest."""
        tasks = {
            address: asyncio.ensure_future(job(address)) for address in self._blueprint.addresses
        }
        try:
            return dict(zip(tasks, await asyncio.gather(*tasks.values()), strict=True))
        finally:
            for task in tasks.values():
                task.cancel()
