"""Attention with a sigmoid gate on its output, QK-norm, and RoPE on only the front of each head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eyrie.models.attention import QKV, ForwardContext, HeadNorms
from eyrie.models.kv_cache import HeadShape, KVCacheSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.rope import Axis, RopeSpec
from eyrie.models.spec import DecoderSpec


@dataclass(frozen=True)
class GatedAttentionSpec:
    """A `MixerSpec`. In `q_proj`, each head's query is followed by its gate."""

    heads: HeadShape
    rope: RopeSpec  # of the part that rotates
    bias: bool = False

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.heads)

    def num_weights(self, hidden_size: int) -> int:
        heads = self.heads
        return hidden_size * (heads.num_qkv_heads + 2 * heads.num_heads) * heads.head_dim

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "GatedAttention":
        return GatedAttention(layer.under("self_attn"), self, decoder, number, input_size)


class GatedAttention:
    """The kernels rotate whole heads, in pairs that are half a head apart.

    So the elements of queries and keys are reordered alike, which changes no score, and the pairs
    that do not rotate get a frequency of zero.
    """

    def __init__(
        self,
        weights: Weights,
        spec: GatedAttentionSpec,
        decoder: DecoderSpec,
        number: int,
        input_size: int,
    ) -> None:
        sharding, rope = weights.sharding, spec.rope
        num_heads, num_kv_heads, head_dim = own = sharding.head_shape(spec.heads)
        q_size, kv_size = num_heads * head_dim, num_kv_heads * head_dim
        num_rotated = 2 * len(rope.frequencies)
        rotated, plain = torch.arange(head_dim).tensor_split([num_rotated])
        within_head = torch.cat([rotated.view(2, -1), plain.view(2, len(plain) // 2)], 1).flatten()

        queries, gates = torch.arange(2 * q_size).view(num_heads, 2, head_dim).unbind(1)
        keys, values = 2 * q_size + torch.arange(2 * kv_size).view(2, num_kv_heads, head_dim)
        order = torch.cat([queries[:, within_head], keys[:, within_head], values]).flatten()
        q_split, kv_split = (sharding.heads(count, head_dim) for count in spec.heads[:2])
        with_gates = {"q_proj": q_split.times(2)}
        modules = with_gates | {"k_proj": kv_split, "v_proj": kv_split}
        self.qkv = weights.linear(input_size, modules, spec.bias, order)
        self.gate = weights.linear(input_size, with_gates, spec.bias, gates.flatten())
        self.out = weights.linear(q_split, {"o_proj": decoder.hidden_size}, spec.bias)

        def load_norm(name: str) -> Tensor:
            """It also applies YaRN's scale, which is only for the elements that rotate."""
            scale = weights.stored(f"{name}.weight", head_dim).float()
            scale = torch.cat([scale[:num_rotated] * rope.scale, scale[num_rotated:]])
            return weights.device_config.put(scale[within_head])

        self.head_norms = HeadNorms(load_norm("q_norm"), load_norm("k_norm"), decoder.norm_eps)
        self.rope = weights.backend.get_rope(_padded(rope, head_dim // 2), own)
        self._number, self._num_heads = number, num_heads

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        cos_sin = context.cos_sin(self.rope)
        qkv = QKV(self.qkv(hidden).view_as(cos_sin[0]), self._num_heads, self.head_norms, cos_sin)
        attended = context.metadata[self._number].attend(self._number, qkv)
        return attended * self.gate(hidden).sigmoid()


def _padded(rope: RopeSpec, num_frequencies: int) -> RopeSpec:
    count = num_frequencies - len(rope.frequencies)
    axes = rope.axes and rope.axes + (Axis.INDEX,) * count
    return replace(rope, frequencies=rope.frequencies + (0.0,) * count, scale=1.0, axes=axes)
