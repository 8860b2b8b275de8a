"""Packs a batch's state spans into one array of integers, which a CUDA graph can be fed."""

from torch import Tensor

from eyrie.models.backends.triton.kernels.delta_net import StateWork, delta_net
from eyrie.models.recurrence import DeltaNetParams, PackedSpan, Snapshot, StateMetadata
from eyrie.models.state_cache import StatePool


def max_packed_length(pool: StatePool, size: int) -> int:
    """Each span has a snapshot in its own slot, and each checkpoint has a slot to itself."""
    return size * len(PackedSpan._fields) + (size + pool.num_slots) * len(Snapshot._fields)


class TritonStateMetadata(StateMetadata):
    """Views of a `pack_spans` array on the GPU. The host never needs to read its contents."""

    def __init__(self, pool: StatePool, packed: Tensor, num_spans: int, num_rows: int) -> None:
        spans, snapshots = packed.tensor_split([num_spans * len(PackedSpan._fields)])
        self.pool, self._work = pool, StateWork(spans.view(num_spans, -1), snapshots, num_rows)

    def delta_net(self, layer: int, params: DeltaNetParams, qkvz: Tensor, ba: Tensor) -> Tensor:
        return delta_net(self.pool, layer, params, self._work, qkvz, ba)
