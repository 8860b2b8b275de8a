"""Places the workers in the Ray cluster: on the caller's node, or in a placement group."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from eyrie.cluster.errors import StartupError
from eyrie.cluster.placement import Bundle, WorkerGroup, cpu_bundles, gpu_bundles
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address

_POLL_S = 0.1


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def find_cpu_nodes() -> set[str]:
    return {n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}


def choose_bundles(
    addresses: Sequence[Address], gpus: Sequence[WorkerGroup], settings: Settings
) -> list[Bundle]:
    """Returns no bundles if the workers are to stay on the caller's node and reserve nothing."""
    pins = settings.worker_resources
    if gpus:
        return gpu_bundles(gpus, pins)
    with_cpus = find_cpu_nodes()
    count = settings.nodes_among(len(with_cpus))
    can_stay = _here() in with_cpus or not with_cpus
    return [] if count == 1 and can_stay and not pins else cpu_bundles(addresses, count, pins)


class WorkerPlacement:
    """Holds a placement group until `release`, or until the process that made it ends.

    When a node is lost, Ray moves its bundles to other nodes that have room.
    """

    def __init__(self, bundles: Sequence[Bundle], timeout_s: float) -> None:
        self._bundles, self._timeout_s = bundles, timeout_s
        self._bundle_index: dict[WorkerGroup, int] = {}
        self._group = None
        if bundles:  # GPUs communicate fastest within a node, while CPUs gain only from more nodes
            strategy = "PACK" if "GPU" in bundles[0].resources else "SPREAD"
            self._group = ray.util.placement_group(
                [bundle.resources for bundle in bundles], strategy
            )

    async def wait(self, at_most_s: float = math.inf) -> None:
        """Wait for the bundles. Nodes may still be joining, or an old replica releasing them."""
        if self._group is None:
            return
        timeout_s = min(self._timeout_s, at_most_s)
        deadline = time.monotonic() + timeout_s
        while (table := await self._look_up())["state"] != "CREATED":
            if time.monotonic() > deadline:
                raise StartupError(f"after {timeout_s:g} s, {self._describe_shortage()}")
            await asyncio.sleep(_POLL_S)
        self._bundle_index = self._bundle_index or self._assign(table["bundles_to_node_id"])

    def options(self, address: Address) -> dict[str, Any]:
        """The options for a worker's actor.

        Workers share a node's cores, so none reserves a CPU.
        """
        if self._group is None:
            strategy = NodeAffinitySchedulingStrategy(_here(), soft=False)
            return {"num_cpus": 0, "scheduling_strategy": strategy}
        ((group, resources),) = (bundle for bundle in self._bundles if address in bundle.workers)
        share = math.floor(1000 * resources.get("GPU", 0) / len(group)) / 1000  # only bookkeeping
        index = PlacementGroupSchedulingStrategy(self._group, self._bundle_index[group])
        return {"num_cpus": 0, "num_gpus": share, "scheduling_strategy": index}

    def release(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)

    async def _look_up(self) -> dict[str, Any]:
        return dict(await asyncio.to_thread(ray.util.placement_group_table, self._group))

    def _assign(self, nodes: dict[int, str]) -> dict[WorkerGroup, int]:
        """Match worker groups to bundles, since Ray places equal bundles in any order.

        They are sorted by node, so that a batch enters each node once, and the coordinator's first.
        """
        free = sorted(nodes, key=lambda index: (nodes[index] != _here(), nodes[index]))
        indices = {}
        for group, resources in self._bundles:
            indices[group] = next(n for n in free if self._bundles[n].resources == resources)
            free.remove(indices[group])
        return indices

    def _describe_shortage(self) -> str:
        needs = Counter(name for bundle in self._bundles for name in bundle.resources)
        parts = starmap(_describe_need, needs.items())
        return (
            f"Ray has no room for the pipeline, which needs {' and '.join(parts)}; add nodes, "
            "raise --placement-timeout, or ask for less with --num-gpus, --num-nodes or "
            "--worker-resources"
        )


def _describe_need(name: str, count: int) -> str:
    total, free = ray.cluster_resources().get(name, 0), ray.available_resources().get(name, 0)
    if name in ("CPU", "GPU"):
        return f"{count} {name}{'s' * (count > 1)} (the cluster has {total:g}, {free:g} free)"
    return f"the resource {name!r} ({'on a node with room' if total else 'no node has it'})"


def _here() -> str:
    return ray.get_runtime_context().get_node_id()
