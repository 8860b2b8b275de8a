"""Builds the worker for an address, however it is going to be run."""

import os

from eyrie.actors.drafter import DrafterWorker
from eyrie.actors.encoder import Defer, EncoderWorker
from eyrie.actors.plan import Blueprint
from eyrie.actors.stage import StageWorker
from eyrie.actors.worker import Send, Worker
from eyrie.cluster.topology import DRAFTER, Address, WorkerInfo


def load_worker(
    blueprint: Blueprint, address: Address, node: str, send: Send, defer: Defer
) -> tuple[Worker, WorkerInfo]:
    where = (address, node, os.getpid(), str(blueprint.placement.device))
    if address.role == "encoder":
        return EncoderWorker(blueprint, send, defer), WorkerInfo(*where)
    if address == DRAFTER:
        drafter = DrafterWorker(blueprint, send)
        return drafter, WorkerInfo(*where, takes_image_rows=drafter.takes_image_rows)
    stage = StageWorker(blueprint, address.rank, send)
    return stage, WorkerInfo(*where, layers=stage.layers)
