"""Runs consecutive layers with delta nets and gated MLPs in one C call."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.delta_net import CpuStateMetadata, net_struct
from eyrie.models.backends.cpu.linear import PackedLinear
from eyrie.models.backends.interface import DenseDeltaLayer
from eyrie.models.state_cache import StatePool


class FusedDeltaLayers:
    """Gives the same bits as calling each `DecoderLayer` in turn."""

    def __init__(self, layers: Sequence[DenseDeltaLayer], pool: StatePool) -> None:
        self._layers, self._pool = layers, pool  # they own the memory that the structs point to
        structs = [_layer_struct(layer, pool) for layer in layers]
        self._structs = (abi.DeltaLayer * len(structs))(*structs)
        self._size = len(layers[0].mlp_scale)
        mixer = pool.shape.input_size + 2 * pool.shape.value_size
        mlp = max(each.dense.gate_up.out_features + each.dense.down.in_features for each in structs)
        self._scratch_size = 2 * self._size + max(mixer, mlp)  # for each token

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        metadata = context.states[self._layers[0].number]
        assert isinstance(metadata, CpuStateMetadata) and metadata.pool is self._pool
        count = metadata.num_tokens
        scratch, out = hidden.new_empty(count * self._scratch_size), hidden.new_empty(hidden.shape)
        abi.library().run_delta_layers(
            *(self._structs, len(self._structs), metadata.batch, count),
            abi.address(hidden, count, self._size),
            *(buffer.data_ptr() for buffer in (metadata.rows, scratch, out)),
        )
        return out


def _layer_struct(layer: DenseDeltaLayer, pool: StatePool) -> abi.DeltaLayer:
    linears = layer.qkvz, layer.out, layer.gate_up, layer.down, layer.ba
    *matrices, ba = (cast(PackedLinear, linear).matrix for linear in linears)
    size = matrices[1].out_features
    scales = (abi.address(scale, size) for scale in (layer.input_scale, layer.mlp_scale))
    dense = abi.Layer(*matrices, *scales, layer.eps)
    return abi.DeltaLayer(dense, ba, net_struct(pool, layer.number, layer.params))
