"""The collectives among the shards of one stage, which are all on one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from eyrie.actors.transport.process_groups import file_store, make_group
from eyrie.cluster.endpoints import LinkEndpoint
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.topology import Address
from eyrie.models.errors import first_line


class ShardLostError(RuntimeError):
    """Unlike a link's failure, this is the end of the worker, since its group cannot be mended."""


class ShardGroup:
    """`Collectives`, once every shard has called `join`.

    The group lasts as long as its processes do, through any recovery that they survive, because
    their CUDA graphs hold its all-reduces.
    """

    def __init__(self, address: Address, size: int, device: torch.device) -> None:
        self._address, self._size, self._device = address, size, device
        self._group: Any = None
        self.failed_to_join = False

    def join(self, leader: LinkEndpoint) -> None:
        """Waits for the other shards. Later calls do nothing."""
        if self._group is not None:
            return
        rank, name = self._address.shard, str(self._address.leader)
        try:
            store = file_store(leader.folder / "shards")
            self._group = make_group(
                store, rank, self._size, self._device, leader.location.host, name
            )
            # NCCL connects at the first operation, and needs the store only until then.
            self.all_reduce(ones := torch.ones(1, device=self._device))
            ones.item()
        except RuntimeError as error:
            self.failed_to_join, reason = True, first_line(error)
            raise WorkerLostError(f"the shards of {name} did not connect: {reason}") from None

    def all_reduce(self, tensor: Tensor) -> None:
        self._run(self._group.allreduce, c10d.AllreduceOptions(), tensor)

    def broadcast(self, tensor: Tensor) -> None:
        self._run(self._group.broadcast, c10d.BroadcastOptions(), tensor)

    def _run(self, operation: Callable[..., Any], options: Any, tensor: Tensor) -> None:
        """NCCL queues it on the current stream, where a graph can capture it, and gives no work."""
        options.asyncOp = False
        try:
            if work := operation([tensor], options):
                work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ShardLostError(f"it lost another shard: {first_line(error)}") from None
