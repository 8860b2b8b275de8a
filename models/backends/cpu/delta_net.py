"""Describes a batch to `delta_net.h`, which does all between a layer's projections in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.abi import address, library
from eyrie.models.recurrence import (
    DeltaNetParams,
    PackedSpan,
    StateMetadata,
    StateSpan,
    count_rows,
    pack_spans,
)
from eyrie.models.state_cache import StatePool


class CpuStateMetadata(StateMetadata):
    """The C kernel stores each matrix in tiles, so no other backend can read its pools."""

    def __init__(self, pool: StatePool, spans: Sequence[StateSpan]) -> None:
        self.pool, self._packed = pool, pack_spans(pool, spans, len(spans))
        self.num_tokens = sum(span.length for span in spans)
        self.rows = torch.empty((count_rows(spans), pool.shape.input_size))  # each layer's in turn
        snapshots = self._packed[len(spans) * len(PackedSpan._fields) :]
        self.batch = abi.StateBatch(self._packed.ctypes.data, snapshots.ctypes.data, len(spans))

    def delta_net(self, layer: int, params: DeltaNetParams, qkvz: Tensor, ba: Tensor) -> Tensor:
        shape, count = self.pool.shape, self.num_tokens
        out = qkvz.new_empty(count, shape.value_size)
        library().delta_net(
            *(net_struct(self.pool, layer, params), self.batch),
            address(qkvz, count, shape.num_channels + shape.value_size),
            address(ba, count, 2 * shape.num_value_heads),
            *(self.rows.data_ptr(), out.data_ptr()),
        )
        return out


def net_struct(pool: StatePool, layer: int, params: DeltaNetParams) -> abi.DeltaNet:
    shape = pool.shape
    return abi.DeltaNet(
        *shape,
        address(params.taps, shape.kernel_size, shape.num_channels),
        address(params.decay_rates, shape.num_value_heads),
        address(params.decay_biases, shape.num_value_heads),
        address(params.norm_scale, shape.value_dim),
        params.eps,
        address(pool.matrices[layer], pool.num_slots, *shape.matrices_shape),
        address(pool.inputs[layer], pool.num_slots, *shape.inputs_shape(pool.max_drafts)),
        pool.max_drafts,
    )
