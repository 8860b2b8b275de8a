"""The body of a worker's Ray actor. It imports torch only once it is running."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from eyrie.cluster import heap
from eyrie.cluster.topology import Address, WorkerInfo

if TYPE_CHECKING:
    from eyrie.actors.blueprint import Blueprint

# Encoding shares its cores with decoding, and yields to it without being starved.
_ENCODING_NICENESS = 5


class EyrieWorker:
    def __init__(self, address: Address, node: str) -> None:
        self._address, self._node = address, node
        heap.begin_loading()

    def __repr__(self) -> str:
        return str(self._address)  # Ray labels the actor's log lines with this

    def load(self, blueprint: "Blueprint", folder: Path) -> WorkerInfo:
        from eyrie.actors.links import Links
        from eyrie.actors.roles import load_worker

        if cores := blueprint.cores_of(self._address):
            os.sched_setaffinity(0, cores)  # of this thread, and those that it starts
        self._device = blueprint.placement.device
        self._links = Links(folder, self._address)
        background = ThreadPoolExecutor(1, initializer=os.nice, initargs=(_ENCODING_NICENESS,))
        self._worker, info = load_worker(
            blueprint, self._address, self._node, self._links.send, background.submit
        )
        heap.end_loading()
        arithmetic = blueprint.placement.describe_arithmetic()
        print(f"Loaded; {arithmetic}", flush=True)  # Ray shows this where the app was deployed from
        return replace(info, cores=cores, arithmetic=arithmetic)

    def serve(self) -> None:
        while True:
            self._worker.handle(*self._links.receive(self._device))
