"""A dense decoder layer in one call, with no Python between its operators."""

from typing import Self

from torch import Tensor

from eyrie.models.attention import Packing, PagedKV
from eyrie.models.layers import DecoderLayer, RMSNorm
from eyrie.models.mlp import GatedMlp
from eyrie.models.native.abi import Layer, address, library
from eyrie.models.native.linear import PackedLinear
from eyrie.models.native.paging import Paging, describe_cache, describe_turn
from eyrie.models.rotary import Rotation


class WholeLayer:
    """Does what `DecoderLayer.__call__` does, bit for bit."""

    def __init__(self, parts: DecoderLayer, layer: Layer, kv: PagedKV) -> None:
        self._parts = parts  # it owns the memory that `layer` points to
        self._layer, self._cache, self._width = (
            layer,
            describe_cache(kv, parts.number),
            kv.spec.width,
        )
        attention = layer.qkv.out_width + layer.out.in_width
        mlp = layer.gate_up.out_width + layer.down.in_width
        self._scratch_width = 2 * self._width + max(attention, mlp)

    @classmethod
    def of(cls, parts: DecoderLayer, kv: PagedKV) -> Self | None:
        """None for a layer with experts, or with any other part that C does not have."""
        if not (isinstance(parts.mlp, GatedMlp) and isinstance(parts.input_norm, RMSNorm)):
            return None
        products = parts.qkv, parts.out, parts.mlp.gate_up, parts.mlp.down
        matrices = [product.matrix for product in products if isinstance(product, PackedLinear)]
        if len(matrices) < len(products):
            return None
        scales = (address(norm.scale, kv.spec.width) for norm in (parts.input_norm, parts.mlp_norm))
        return cls(parts, Layer(*matrices, *scales, parts.mlp_norm.eps), kv)

    def __call__(self, hidden: Tensor, rotation: Rotation, packing: Packing) -> Tensor:
        assert isinstance(packing, Paging)
        count = packing.batch.num_tokens
        turn = describe_turn(rotation, self._parts.head_norms, *packing.shape)
        scratch, out = hidden.new_empty(count * self._scratch_width), hidden.new_empty(hidden.shape)
        buffers = address(hidden, count, self._width), scratch.data_ptr(), out.data_ptr()
        library().run_layer(self._layer, self._cache, packing.batch, turn, *buffers)
        return out
