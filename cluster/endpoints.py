"""Where a pipeline's processes were placed, and which transport each link therefore uses."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from eyrie.cluster.settings import TransportChoice
from eyrie.cluster.topology import FIRST_STAGE, Address, Link, Transport

LOOPBACK = "127.0.0.1"


class Location(NamedTuple):
    node: str
    host: str = LOOPBACK  # the node's address in the cluster
    gpu: str | None = None  # Ray's id for the GPU on that node


@dataclass(frozen=True)
class LinkEndpoint:
    """How to reach one process. It has ports only in a pipeline that spans nodes."""

    location: Location
    folder: Path
    port: int | None = None
    store_port: int | None = None  # the port of its torch.distributed store


def remove_folders(endpoints: Iterable[LinkEndpoint], here: Location) -> None:
    """Remove the folders of processes on this node. A killed process leaves its own behind."""
    for endpoint in endpoints:
        if endpoint.location.node == here.node:
            shutil.rmtree(endpoint.folder, ignore_errors=True)


def plan_links(locations: Mapping[Address, Location], choice: TransportChoice) -> list[Link]:
    """`locations` has the workers in the order in which tensors flow. Only leaders have links."""
    leaders = (address for address in locations if not address.shard)
    pairs = [(a, FIRST_STAGE if a.role == "encoder" else after) for a, after in pairwise(leaders)]
    return [
        Link(sender, receiver, _choose_transport(locations[sender], locations[receiver], choice))
        for sender, receiver in pairs
    ]


def _choose_transport(sender: Location, receiver: Location, choice: TransportChoice) -> Transport:
    if choice == "socket":
        return "socket"
    if sender.gpu is None or receiver.gpu is None:
        return "gloo" if choice == "distributed" else "socket"
    return "cuda-ipc" if sender == receiver else "nccl"  # NCCL refuses two ranks on one GPU
