"""Dense decoder layers in one call, with no Python between their operators."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from eyrie.models.backends.cpu.abi import Layer, address, library
from eyrie.models.backends.cpu.attention import (
    CpuAttentionMetadata,
    describe_cache,
    describe_norms,
    describe_rotation,
)
from eyrie.models.backends.cpu.linear import PackedLinear
from eyrie.models.backends.reference.rope import CosSin
from eyrie.models.kv_cache import AttentionMetadata, PagedKV
from eyrie.models.layers.decoder_layer import DecoderLayer, RMSNorm
from eyrie.models.layers.mlp import GatedMlp


class FusedLayers:
    """Does what calling each `DecoderLayer` in turn does, bit for bit."""

    def __init__(self, parts: Sequence[DecoderLayer], kv: PagedKV, layers: Sequence[Layer]) -> None:
        self._parts, self._kv = parts, kv  # they own the memory that `layers` point to
        self._layers, self._width = (Layer * len(layers))(*layers), layers[0].qkv.in_features
        attention = max(layer.qkv.out_features + layer.out.in_features for layer in layers)
        mlp = max(layer.gate_up.out_features + layer.down.in_features for layer in layers)
        self._scratch_width = 2 * self._width + max(attention, mlp)

    @classmethod
    def of(cls, parts: Sequence[DecoderLayer], kv: PagedKV) -> Self | None:
        """None if a layer has experts, or any other part that C does not have."""
        layers = [layer for part in parts if (layer := _describe(part, kv))]
        return cls(parts, kv, layers) if len(layers) == len(parts) else None

    def __call__(self, hidden: Tensor, cos_sin: CosSin, packing: AttentionMetadata) -> Tensor:
        assert isinstance(packing, CpuAttentionMetadata) and packing.kv is self._kv
        count, turn = packing.batch.num_tokens, describe_rotation(cos_sin, *packing.shape)
        scratch, out = hidden.new_empty(count * self._scratch_width), hidden.new_empty(hidden.shape)
        buffers = address(hidden, count, self._width), scratch.data_ptr(), out.data_ptr()
        library().run_layers(self._layers, len(self._layers), packing.batch, turn, *buffers)
        return out


def _describe(parts: DecoderLayer, kv: PagedKV) -> Layer | None:
    if not (isinstance(parts.mlp, GatedMlp) and isinstance(parts.input_norm, RMSNorm)):
        return None
    products = parts.qkv, parts.out, parts.mlp.gate_up, parts.mlp.down
    matrices = [product.matrix for product in products if isinstance(product, PackedLinear)]
    if len(matrices) < len(products):
        return None
    scales = (
        address(norm.scale, kv.spec.hidden_size) for norm in (parts.input_norm, parts.mlp_norm)
    )
    head_norms = describe_norms(parts.head_norms, kv.spec.head_dim)
    cache = describe_cache(kv, parts.number)
    return Layer(*matrices, *scales, parts.mlp_norm.eps, head_norms, cache)
