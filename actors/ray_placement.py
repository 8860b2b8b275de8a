"""Finds each worker a seat in the Ray cluster: on the caller's node, or on a reserved GPU."""

import asyncio
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import psutil
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from eyrie.cluster.cards import Card
from eyrie.cluster.errors import StartupError
from eyrie.cluster.topology import Address

PATIENCE_S = 60.0  # nodes may still be joining, or an earlier replica letting go of its GPUs
_THREADS_BESIDE_A_CARD = 4  # for loading weights and preprocessing pictures


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


@dataclass(frozen=True)
class Seating:
    """Its placement group ends with `release`, or with the actor or program that made it."""

    group: PlacementGroup | None = None
    bundles: dict[Card, int] = field(default_factory=dict)

    @classmethod
    async def reserve(cls, cards: Sequence[Card]) -> Self:
        if not cards:
            return cls()
        group = ray.util.placement_group([{"GPU": 1} for _ in cards], strategy="PACK")
        try:
            await asyncio.wait_for(group.ready(), PATIENCE_S)
        except BaseException as error:
            ray.util.remove_placement_group(group)
            if not isinstance(error, TimeoutError):
                raise
            raise StartupError(
                f"the pipeline needs {len(cards)} GPUs, but after {PATIENCE_S:.0f} s the Ray "
                f"cluster has {ray.available_resources().get('GPU', 0):g} free of {count_gpus()}; "
                "add or free some, or lower --num-gpus"
            ) from None
        # Ray orders bundles anyhow. Sorted, a batch enters each node once, and the caller's first.
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        here = ray.get_runtime_context().get_node_id()
        order = sorted(nodes, key=lambda bundle: (nodes[bundle] != here, nodes[bundle]))
        return cls(group, dict(zip(cards, order, strict=True)))

    def options(self, address: Address) -> dict[str, Any]:
        """For the worker's actor. Workers take turns on a node's cores, so none reserves any."""
        if self.group is None:
            here = ray.get_runtime_context().get_node_id()
            strategy = NodeAffinitySchedulingStrategy(here, soft=False)
            return {"num_cpus": 0, "scheduling_strategy": strategy}
        (card,) = (card for card in self.bundles if address in card)
        return {
            "num_cpus": 0,
            "num_gpus": math.floor(1000 / len(card)) / 1000,  # only Ray's bookkeeping
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundles[card]),
        }

    def count_threads(self) -> int:
        if self.group:
            return _THREADS_BESIDE_A_CARD
        here = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
        cores = psutil.cpu_count(logical=False) or 1
        cores = min(cores, int(node["Resources"].get("CPU", cores)), len(os.sched_getaffinity(0)))
        return max(1, cores)

    def release(self) -> None:
        if self.group:
            ray.util.remove_placement_group(self.group)
