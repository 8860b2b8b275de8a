"""Builds the worker for an address, however it is going to be run."""

import os

from eyrie.actors.drafter import DrafterWorker
from eyrie.actors.encoder import Defer, EncoderWorker
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.actors.worker import Send, Worker
from eyrie.cluster.topology import DRAFTER, Address, WorkerInfo


def load_worker(
    plan: PipelinePlan, address: Address, node: str, send: Send, defer: Defer
) -> tuple[Worker, WorkerInfo]:
    where = (address, node, os.getpid(), str(plan.device_config.device))
    if address.role == "encoder":
        return EncoderWorker(plan, send, defer), WorkerInfo(*where)
    if address == DRAFTER:
        drafter = DrafterWorker(plan, send)
        return drafter, WorkerInfo(*where, takes_image_embeddings=drafter.takes_image_embeddings)
    stage = StageWorker(plan, address.rank, send)
    return stage, WorkerInfo(*where, layers=stage.layers)
