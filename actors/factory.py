"""Builds the worker for an address, on Ray or in the local pipeline."""

import os
from dataclasses import replace

from eyrie.actors.drafter import DrafterWorker
from eyrie.actors.encoder import Defer, EncoderWorker
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.actors.worker import Send, Worker
from eyrie.cluster.topology import DRAFTER, Address, WorkerInfo
from eyrie.models.backends.select import select_backend
from eyrie.models.sharding import Collectives, Sharding


def load_worker(
    plan: PipelinePlan,
    address: Address,
    node: str,
    send: Send,
    defer: Defer,
    group: Collectives | None = None,
) -> tuple[Worker, WorkerInfo]:
    """A shard needs its stage's `group`."""
    backend = select_backend(plan.device_config)
    info = WorkerInfo(
        address, node, os.getpid(), str(plan.device_config.device), kernels=backend.describe()
    )
    if address.role == "encoder":
        return EncoderWorker(plan, backend, send, defer), info
    if address == DRAFTER:
        drafter = DrafterWorker(plan, backend, send)
        return drafter, replace(info, takes_image_embeddings=drafter.takes_image_embeddings)
    sharding = Sharding(address.shard, plan.num_shards, group)
    stage = StageWorker(plan, backend, address.rank, send, sharding)
    return stage, replace(info, layers=stage.layers, num_shards=plan.num_shards)
