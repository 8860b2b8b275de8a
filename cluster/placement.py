"""Decides which workers share a GPU or a node, and the Ray resources that each group asks for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from eyrie.cluster.errors import StartupError
from eyrie.cluster.topology import DRAFTER, Address

WorkerGroup = tuple[Address, ...]  # the workers on one GPU, or on one node
_PIN_AMOUNT = 0.001  # this much of a custom resource pins a worker without limiting the replicas


class Bundle(NamedTuple):
    workers: WorkerGroup
    resources: dict[str, float]


class Gang(NamedTuple):
    """Bundles that Ray reserves together, as one placement group."""

    bundles: list[Bundle]
    strategy: Literal["PACK", "STRICT_PACK", "SPREAD"]


def assign_devices(addresses: Sequence[Address], count: int) -> tuple[WorkerGroup, ...]:
    """Group the workers onto `count` devices, in pipeline order. Stages get their own first."""
    if count >= len(addresses):
        return tuple((address,) for address in addresses)
    stages = [address for address in addresses if address.role == "stage"]
    helpers = [address for address in addresses if address.role != "stage"]
    numbers = {stage: n * min(count, len(stages)) // len(stages) for n, stage in enumerate(stages)}
    if (num_spare := count - len(stages)) > 0:
        numbers |= {helper: len(stages) + n % num_spare for n, helper in enumerate(helpers)}
    else:
        numbers |= {helper: helper.rank % count for helper in helpers} | {DRAFTER: count - 1}
    return tuple(tuple(a for a in addresses if numbers[a] == n) for n in range(count))


def gpu_bundles(gpus: Sequence[WorkerGroup], pins: Mapping[str, str]) -> list[Bundle]:
    """One bundle for each GPU, with the custom resources of all of its workers."""
    return [Bundle(gpu, {"GPU": 1.0} | _pinned(gpu, pins)) for gpu in gpus]


def cpu_bundles(addresses: Sequence[Address], count: int, pins: Mapping[str, str]) -> list[Bundle]:
    """One bundle for each node and custom resource.

    A stage's shards stay together. The drafter stays with the last stage, whose hidden states it
    reads, unless it is pinned elsewhere.
    """
    others = [address for address in addresses if address != DRAFTER]
    leaders = [address for address in others if not address.shard]
    nodes = {a: node for node, group in enumerate(assign_devices(leaders, count)) for a in group}
    places = {address: (nodes[address.leader], _pin_of(address, pins)) for address in others}
    if DRAFTER in addresses:
        node, pin = places[others[-1]]
        places[DRAFTER] = node, _pin_of(DRAFTER, pins) or pin
    groups = defaultdict(list)
    for address in sorted(places, key=lambda address: places[address][0]):
        groups[places[address]].append(address)
    return [Bundle(tuple(group), {"CPU": 1.0} | _pinned(group, pins)) for group in groups.values()]


def form_gangs(bundles: Sequence[Bundle]) -> list[Gang]:
    """GPUs communicate fastest within a node, while CPUs gain only from more nodes.

    A stage's shards must be on one node, which Ray can promise only for a whole placement group.
    Those groups come first, so that a lone GPU is not taken from the only node that fits them.
    """
    if not bundles or "GPU" not in bundles[0].resources:
        return [Gang(list(bundles), "SPREAD")] if bundles else []
    sharded = dict.fromkeys(a.leader for bundle in bundles for a in bundle.workers if a.shard)
    if not sharded:
        return [Gang(list(bundles), "PACK")]
    gangs = [
        Gang([b for b in bundles if any(a.leader == stage for a in b.workers)], "STRICT_PACK")
        for stage in sharded
    ]
    rest = [bundle for bundle in bundles if not any(a.leader in sharded for a in bundle.workers)]
    return gangs + [Gang([bundle], "STRICT_PACK") for bundle in rest]


def check_worker_resources(addresses: Sequence[Address], pins: Mapping[str, str]) -> None:
    names = {name for address in addresses for name in (address.role, _full_name(address))}
    if unknown := pins.keys() - names:
        raise StartupError(
            f"--worker-resources names {min(unknown)!r}, "
            f"but the pipeline has only {', '.join(sorted(names))}"
        )


def _pinned(group: Sequence[Address], pins: Mapping[str, str]) -> dict[str, float]:
    return {pin: _PIN_AMOUNT for address in group if (pin := _pin_of(address, pins))}


def _pin_of(address: Address, pins: Mapping[str, str]) -> str | None:
    return pins.get(_full_name(address)) or pins.get(address.role)


def _full_name(address: Address) -> str:
    return address.role if address == DRAFTER else f"{address.role}-{address.rank}"
