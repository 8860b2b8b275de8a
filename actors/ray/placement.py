"""Places the workers in the Ray cluster: on the caller's node, or in a placement group."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from eyrie.cluster.errors import StartupError
from eyrie.cluster.placement import Bundle, Gang, WorkerGroup, cpu_bundles, form_gangs, gpu_bundles
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import Address

_POLL_S = 0.1
_NUM_HINT_POLLS = 20  # a group that takes longer waits for nodes, and the next must ask for its own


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
    """Holds placement groups until `release`, or until the process that made them ends.

    When a node is lost, Ray moves its bundles to other nodes that have room.
    """

    def __init__(self, bundles: Sequence[Bundle], timeout_s: float) -> None:
        self._bundles, self._timeout_s, self._gangs = bundles, timeout_s, form_gangs(bundles)
        self._groups: list[Any] = []
        self._places: dict[WorkerGroup, PlacementGroupSchedulingStrategy] = {}

    async def wait(self, at_most_s: float = math.inf) -> None:
        """Wait for the bundles. Nodes may still be joining, or an old replica releasing them."""
        timeout_s = min(self._timeout_s, at_most_s)
        deadline, nodes = time.monotonic() + timeout_s, []
        for gang in self._gangs[len(self._groups) :]:
            await self._reserve(gang)
        for group in self._groups:
            while (table := await _look_up(group))["state"] != "CREATED":
                if time.monotonic() > deadline:
                    raise StartupError(f"after {timeout_s:g} s, {self._describe_shortage()}")
                await asyncio.sleep(_POLL_S)
            nodes.append(table["bundles_to_node_id"])
        self._places = self._places or self._assign(nodes)

    def options(self, address: Address) -> dict[str, Any]:
        """The options for a worker's actor.

        Workers share a node's cores, so none reserves a CPU.
        """
        if not self._gangs:
            strategy = NodeAffinitySchedulingStrategy(_here(), soft=False)
            return {"num_cpus": 0, "scheduling_strategy": strategy}
        ((group, resources),) = (bundle for bundle in self._bundles if address in bundle.workers)
        share = math.floor(1000 * resources.get("GPU", 0) / len(group)) / 1000  # only bookkeeping
        return {"num_cpus": 0, "num_gpus": share, "scheduling_strategy": self._places[group]}

    def release(self) -> None:
        for group in self._groups:
            ray.util.remove_placement_group(group)

    async def _reserve(self, gang: Gang) -> None:
        """On the previous group's node if it has room. Ray itself would take the emptiest node."""
        node = None
        for _ in range(_NUM_HINT_POLLS if self._groups else 0):
            if node := (await _look_up(self._groups[-1]))["bundles_to_node_id"][0] or None:
                break
            await asyncio.sleep(_POLL_S)
        resources = [bundle.resources for bundle in gang.bundles]
        group = ray.util.placement_group(resources, gang.strategy, _soft_target_node_id=node)
        self._groups.append(group)

    def _assign(
        self, nodes: Sequence[Mapping[int, str]]
    ) -> dict[WorkerGroup, PlacementGroupSchedulingStrategy]:
        """Match workers to groups and bundles, since Ray places equal ones in any order."""
        needs = [(gang.strategy, [b.resources for b in gang.bundles]) for gang in self._gangs]
        numbers = _match(needs, {number: each[0] for number, each in enumerate(nodes)})
        return {
            bundle.workers: PlacementGroupSchedulingStrategy(self._groups[number], index)
            for gang, number in zip(self._gangs, numbers, strict=True)
            for bundle, index in zip(
                gang.bundles, _match(needs[number][1], nodes[number]), strict=True
            )
        }

    def _describe_shortage(self) -> str:
        needs = Counter(name for bundle in self._bundles for name in bundle.resources)
        parts = list(starmap(_describe_need, needs.items()))
        if self._gangs[0].strategy == "STRICT_PACK":
            parts.append(f"one node for the {len(self._gangs[0].bundles)} shards of each stage")
        return (
            f"Ray has no room for the pipeline, which needs {' and '.join(parts)}; add nodes, "
            "raise --placement-timeout, or ask for less with --num-gpus, --num-nodes or "
            "--worker-resources"
        )


async def _look_up(group: Any) -> dict[str, Any]:
    return dict(await asyncio.to_thread(ray.util.placement_group_table, group))


def _match(needs: Sequence[object], nodes: Mapping[int, str]) -> list[int]:
    """For each need, the index of an equal one, which Ray has placed on `nodes[index]`.

    They are sorted by node, so that a batch enters each node once, and the coordinator's first.
    """
    free, indices = sorted(nodes, key=lambda index: (nodes[index] != _here(), nodes[index])), []
    for need in needs:
        indices.append(next(index for index in free if needs[index] == need))
        free.remove(indices[-1])
    return indices


def _describe_need(name: str, count: int) -> str:
    total, free = ray.cluster_resources().get(name, 0), ray.available_resources().get(name, 0)
    if name in ("CPU", "GPU"):
        return f"{count} {name}{'s' * (count > 1)} (the cluster has {total:g}, {free:g} free)"
    return f"the resource {name!r} ({'on a node with room' if total else 'no node has it'})"


def _here() -> str:
    return ray.get_runtime_context().get_node_id()
