"""Runs each worker as a Ray actor. Ray places and watches them; `Links` carries the steps."""

import asyncio
import concurrent.futures
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import ray

from eyrie.actors.blueprint import Blueprint
from eyrie.actors.links import Links
from eyrie.actors.ray_placement import Seating
from eyrie.actors.ray_worker import EyrieWorker, find_site
from eyrie.actors.sockets import make_key
from eyrie.cluster.cards import CardMemory
from eyrie.cluster.errors import StartupError, UnusableCardError, WorkerLostError
from eyrie.cluster.messages import Halt, Order, Report
from eyrie.cluster.topology import COORDINATOR, Address, WorkerInfo, destination
from eyrie.cluster.wiring import Contact, Site, lay_links
from eyrie.models.errors import first_line

# OpenMP's default spin after each product would take the cores from the next worker in the ring.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "20000"}
_FAREWELL_S = 2


class RayPipeline:
    """A `Pipeline`, once `settle`, `load` and `resume` have run. Its actors end with the caller."""

    def __init__(self, blueprint: Blueprint, seating: Seating) -> None:
        self.workers: Sequence[WorkerInfo] = []
        self._blueprint, self._seating, self._site = blueprint, seating, find_site()
        self._actors = {address: self._start_actor(address) for address in blueprint.addresses}
        self._contacts: dict[Address, Contact] = {}
        self._lives: dict[asyncio.Future[Any], Address] = {}

    async def settle(self) -> None:
        """Waits for the actors, and finds out where they are."""
        sites: dict[Address, Site] = await self._call_all("settle", self._blueprint)
        self._tensor_links = lay_links(sites, self._blueprint.transport)
        is_spread = any(site.node != self._site.node for site in sites.values())
        key, inside = make_key() if is_spread else None, ray.get_runtime_context().get_temp_dir()
        self._links = Links(COORDINATOR, self._site, key=key, inside=inside)
        self._contacts = {COORDINATOR: self._links.contact}
        self._contacts |= await self._call_all("listen", key)
        self._links.connect(self._contacts)

    async def load(self) -> None:
        infos = await self._call_all("load", self._site.node)
        await self._call_all("connect", self._contacts, self._tensor_links)
        onward = {link.sender: link for link in self._tensor_links}
        self.workers = [replace(info, link=onward.get(info.address)) for info in infos.values()]

    def resume(self) -> None:
        for address, actor in self._actors.items():
            life = asyncio.wrap_future(actor.serve.remote().future())
            life.add_done_callback(lambda ended: ended.exception())  # `close` ends them unread
            self._lives[life] = address

    def halt(self) -> None:
        """A worker that is serving answers no call. Nothing may be in flight."""
        for address in self._lives.values():
            self._links.send(address, Halt(), {})
        self._lives = {}

    async def measure(self) -> list[CardMemory]:
        memory = await self._call_all("measure")
        # Workers start CUDA as they are measured, so the last on a card sees the most in use.
        return [CardMemory(card, *max(memory[a] for a in card)) for card in self._blueprint.cards]

    async def resize_kv(self, num_pages: int) -> None:
        await self._call_all("resize_kv", num_pages)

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
        self.halt()
        nearby = {a: c for a, c in self._contacts.items() if c.site.node == self._site.node}
        # Only a worker itself can remove its folder from another node.
        far = [self._actors[address] for address in self._contacts.keys() - nearby]
        concurrent.futures.wait([actor.close.remote().future() for actor in far], _FAREWELL_S)
        for actor in self._actors.values():
            ray.kill(actor)
        self._seating.release()
        if self._contacts:
            self._links.close()
        for contact in nearby.values():
            shutil.rmtree(contact.folder, ignore_errors=True)

    def _start_actor(self, address: Address) -> Any:
        threads = len(self._blueprint.cores_of(address) or ()) or self._seating.count_threads()
        actor_class: Any = ray.remote(EyrieWorker)
        return actor_class.options(
            max_restarts=0,  # a worker that was silently restarted would have an empty KV cache
            enable_task_events=False,
            runtime_env={"env_vars": _SHORT_SPIN | {"OMP_NUM_THREADS": str(threads)}},
            **self._seating.options(address),
        ).remote(address)

    async def _call_all(self, method: str, *arguments: object) -> dict[Address, Any]:
        async def call(address: Address) -> Any:
            try:
                return await getattr(self._actors[address], method).remote(*arguments)
            except UnusableCardError as error:  # Ray's error is also of its cause's class
                raise UnusableCardError(_cause(error)) from None
            except ray.exceptions.RayError as error:
                raise StartupError(f"the worker {address} failed: {_cause(error)}") from None

        results = await asyncio.gather(*map(call, self._actors))
        return dict(zip(self._actors, results, strict=True))


def _cause(error: BaseException | None) -> str:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    return first_line(cause) if cause else "it returned"
