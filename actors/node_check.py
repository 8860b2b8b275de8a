"""Refuses a node that cannot hold its workers' weights, before they are downloaded."""

from collections.abc import Collection

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.gpu_memory import WAYS_TO_FIT, gib
from eyrie.cluster.topology import Address
from eyrie.models.host_memory import measure_host
from eyrie.models.loading.downloads import check_disk


def check_node(plan: PipelinePlan, workers: Collection[Address], node: str) -> None:
    """Call it on the node that has these workers. GPUs have `check_weights_fit` for their memory.

    Memory that is in use counts too, since a replica that is being replaced will give up its own.
    """
    weight_bytes, total_bytes = plan.weight_bytes(workers), measure_host().total_bytes
    if not plan.gpus and weight_bytes > total_bytes:
        raise StartupError(
            f"{node} has {gib(total_bytes)} of memory, but the weights of "
            f"{', '.join(map(str, workers))} take {gib(weight_bytes)}, of the model's "
            f"{gib(plan.weight_bytes(plan.addresses))}; use more nodes and a larger {WAYS_TO_FIT}"
        )
    check_disk(plan.weight_files(workers), node)
