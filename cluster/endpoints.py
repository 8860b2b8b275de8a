"""Where a pipeline's processes turned out to be, and so how tensors pass between them."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from eyrie.cluster.settings import TransportChoice
from eyrie.cluster.topology import FIRST_STAGE, Address, Link, Transport

LOOPBACK = "127.0.0.1"


class Site(NamedTuple):
    node: str
    host: str = LOOPBACK  # the node's address in the cluster
    card: str | None = None  # Ray's name for it on that node


@dataclass(frozen=True)
class Contact:
    """How to reach one process. It has ports only in a pipeline that spans nodes."""

    site: Site
    folder: Path
    port: int | None = None
    store_port: int | None = None  # where the receiver of its channel finds it


def remove_folders(contacts: Iterable[Contact], here: Site) -> None:
    """A process that was killed leaves its own, and only another on its node can remove it."""
    for contact in contacts:
        if contact.site.node == here.node:
            shutil.rmtree(contact.folder, ignore_errors=True)


def lay_links(sites: Mapping[Address, Site], choice: TransportChoice) -> list[Link]:
    """`sites` are the workers', in the order in which tensors flow."""
    pairs = [(a, FIRST_STAGE if a.role == "encoder" else after) for a, after in pairwise(sites)]
    return [
        Link(sender, receiver, _choose_transport(sites[sender], sites[receiver], choice))
        for sender, receiver in pairs
    ]


def _choose_transport(sender: Site, receiver: Site, choice: TransportChoice) -> Transport:
    if choice == "socket":
        return "socket"
    if sender.card is None or receiver.card is None:
        return "gloo" if choice == "distributed" else "socket"
    return "cuda-ipc" if sender == receiver else "nccl"  # NCCL refuses two ranks on one card
