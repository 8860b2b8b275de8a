"""The body of a worker's Ray actor. It imports torch only once it is running."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from eyrie.cluster import heap
from eyrie.cluster.cards import gib
from eyrie.cluster.errors import StartupError, UnusableCardError
from eyrie.cluster.messages import Halt
from eyrie.cluster.topology import Address, Link, WorkerInfo
from eyrie.cluster.wiring import Contact, Site

if TYPE_CHECKING:
    from eyrie.actors.blueprint import Blueprint
    from eyrie.models.placement import Memory

# Encoding shares its cores with decoding, and yields to it without being starved.
_ENCODING_NICENESS = 5


def find_site() -> Site:
    node, cards = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
    return Site(node, ray.util.get_node_ip_address(), str(cards[0]) if cards else None)


class EyrieWorker:
    """Its methods are called in the order in which they stand."""

    def __init__(self, address: Address) -> None:
        self._address, self._site = address, find_site()
        heap.begin_loading()

    def __repr__(self) -> str:
        return str(self._address)  # Ray labels the actor's log lines with this

    def settle(self, blueprint: "Blueprint") -> Site:
        self._blueprint = blueprint
        if cores := blueprint.cores_of(self._address):
            os.sched_setaffinity(0, cores)  # of this thread, and those that it starts
        if obstacle := blueprint.placement.obstacle():
            raise UnusableCardError(f"the GPU at {self._site.host} cannot be used: {obstacle}")
        return self._site

    def measure(self) -> "Memory":
        return self._blueprint.placement.memory()

    def listen(self, key: bytes | None) -> Contact:
        from eyrie.actors.links import Links

        device, inside = self._blueprint.placement.device, ray.get_runtime_context().get_temp_dir()
        self._links = Links(self._address, self._site, device, key, inside)
        return self._links.contact

    def load(self, coordinators_node: str) -> WorkerInfo:
        from eyrie.actors.roles import load_worker

        blueprint, (node, _, card) = self._blueprint, self._site
        if node != coordinators_node:
            blueprint = blueprint.fetch_here()
        background = ThreadPoolExecutor(1, initializer=os.nice, initargs=(_ENCODING_NICENESS,))
        with self._explaining_lack_of_memory():
            self._worker, info = load_worker(
                blueprint, self._address, node, self._links.send, background.submit
            )
        heap.end_loading()
        arithmetic = blueprint.placement.describe_arithmetic()
        print(f"Loaded; {arithmetic}", flush=True)  # Ray shows this where the app was deployed from
        # Ray shows each worker only its own card, so torch knows them all by one number.
        device = info.device if card is None else f"cuda:{card}"
        cores = blueprint.cores_of(self._address)
        return replace(info, device=device, cores=cores, arithmetic=arithmetic)

    def connect(self, contacts: Mapping[Address, Contact], links: Sequence[Link]) -> None:
        self._links.connect(contacts, links)

    def serve(self) -> None:
        """Until `Halt`, which lets Ray's calls in again."""
        with self._explaining_lack_of_memory():
            while not isinstance((mail := self._links.receive())[0], Halt):
                self._worker.handle(*mail)
                del mail  # or its tensors would stay on the card while the next ones arrive

    def resize_kv(self, num_pages: int) -> None:
        with self._explaining_lack_of_memory():
            self._worker.resize_kv(num_pages)
        self._blueprint.placement.release_cached_memory()

    def close(self) -> None:
        self._links.close()

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        import torch

        try:
            yield
        except torch.OutOfMemoryError:
            total, used = self.measure()
            raise StartupError(
                f"its card ran out of memory, with {gib(used)} of {gib(total)} in use; lower "
                "--max-num-batched-tokens or the size of images (--mm-processor-kwargs), or use "
                "more GPUs with --pipeline-parallel-size"
            ) from None
