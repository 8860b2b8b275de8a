"""Runs consecutive dense layers in one C call, with no Python between their operators."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from eyrie.models.attention import ForwardContext
from eyrie.models.backends.cpu.abi import Layer, Matrix, address, library
from eyrie.models.backends.cpu.attention import (
    CpuAttentionMetadata,
    cache_struct,
    cos_sin_struct,
    norms_struct,
)
from eyrie.models.backends.cpu.linear import PackedLinear
from eyrie.models.backends.interface import DenseLayer
from eyrie.models.kv_cache import PagedKV


class FusedLayers:
    """Gives the same bits as each `DecoderLayer` in turn, but for an output gate's sigmoid."""

    def __init__(self, layers: Sequence[DenseLayer], kv: PagedKV) -> None:
        self._layers, self._kv = layers, kv  # they own the memory that the structs point to
        structs = [_layer_struct(layer, kv) for layer in layers]
        self.structs, self.hidden_size = (Layer * len(structs))(*structs), len(layers[0].mlp_scale)
        attention = max(layer.qkv.out_features + layer.out.in_features for layer in structs)
        mlp = max(layer.gate_up.out_features + layer.down.in_features for layer in structs)
        self.scratch_size = 2 * self.hidden_size + max(attention, mlp)  # for each token

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        first = self._layers[0]
        metadata = context.metadata[first.number]
        assert isinstance(metadata, CpuAttentionMetadata) and metadata.kv is self._kv
        count = metadata.batch.num_tokens
        cos_sin = cos_sin_struct(context.cos_sin(first.rope), *metadata.shape)
        scratch, out = hidden.new_empty(count * self.scratch_size), hidden.new_empty(hidden.shape)
        buffers = address(hidden, count, self.hidden_size), scratch.data_ptr(), out.data_ptr()
        library().run_layers(self.structs, len(self.structs), metadata.batch, cos_sin, *buffers)
        return out


def scale_address(scale: Tensor | None, size: int) -> int | None:
    return None if scale is None else address(scale, size)


def _layer_struct(layer: DenseLayer, kv: PagedKV) -> Layer:
    linears = layer.qkv, layer.out, layer.gate_up, layer.down
    matrices = [cast(PackedLinear, linear).matrix for linear in linears]
    scales = (
        scale_address(s, matrices[1].out_features) for s in (layer.input_scale, layer.mlp_scale)
    )
    head_norms = norms_struct(layer.head_norms, kv.heads.head_dim)
    gate = cast(PackedLinear, layer.output_gate).matrix if layer.output_gate else Matrix()
    return Layer(*matrices, *scales, layer.eps, head_norms, cache_struct(kv, layer.number), gate)
