"""Grouped-query attention with RoPE, over the paged KV cache."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from eyrie.models.attention import QKV, ForwardContext, HeadNorms
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.rope import CosSin, RopeSpec
from eyrie.models.spec import DecoderSpec


@dataclass(frozen=True)
class AttentionSpec:
    """A `MixerSpec`."""

    heads: HeadShape
    rope: RopeSpec
    attention_range: AttentionRange = AttentionRange()  # noqa: RUF009 - a tuple
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: Literal["learnt", "weightless"] | None = None  # of each query and key head
    is_bidirectional: bool = False  # within the `bidirectional` ranges of a `Span`

    def __post_init__(self) -> None:
        for size in self.attention_range:
            if size is not None and size < 0:
                raise CheckpointError(f"a window or block of attention cannot have {size} tokens")

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.heads, self.attention_range, is_bidirectional=self.is_bidirectional)

    def num_weights(self, hidden_size: int) -> int:
        return hidden_size * (self.heads.num_qkv_heads + self.heads.num_heads) * self.heads.head_dim

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "Attention":
        return Attention(layer.under("self_attn"), self, decoder, number, input_size)


class Attention:
    def __init__(
        self,
        weights: Weights,
        spec: AttentionSpec,
        decoder: DecoderSpec,
        number: int,
        input_size: int,
    ) -> None:
        num_heads, num_kv_heads, head_dim = spec.heads
        q_size, kv_size = (weights.sharding.heads(n, head_dim) for n in (num_heads, num_kv_heads))
        own = weights.sharding.head_shape(spec.heads)
        self.qkv = weights.linear(
            input_size,
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size},
            spec.qkv_bias,
            order=_deinterleaving_order(own) if spec.rope.is_interleaved else None,
        )
        self.head_norms = _load_head_norms(weights, spec, decoder.norm_eps)
        self.out = weights.linear(q_size, {"o_proj": decoder.hidden_size}, spec.out_bias)
        self.rope = weights.backend.get_rope(spec.rope, own)
        self._number, self._num_heads = number, own.num_heads

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.project(hidden, context.cos_sin(self.rope))
        return context.metadata[self._number].attend(self._number, qkv)

    def project(self, hidden: Tensor, cos_sin: CosSin) -> QKV:
        return QKV(self.qkv(hidden).view_as(cos_sin[0]), self._num_heads, self.head_norms, cos_sin)


def _load_head_norms(weights: Weights, spec: AttentionSpec, eps: float) -> HeadNorms | None:
    size = spec.heads.head_dim
    match spec.head_norm:
        case "learnt":
            query_scale, key_scale = (weights.vector(f"{x}_norm.weight", size) for x in "qk")
            return HeadNorms(query_scale, key_scale, eps)
        case "weightless":
            ones = weights.device_config.put(torch.ones(size))
            return HeadNorms(ones, ones, eps)
    return None


def _deinterleaving_order(heads: HeadShape) -> Tensor:
    """A permutation of the QKV projection's outputs that puts adjacent pairs half a head apart.

    Scores do not change when queries and keys are permuted alike, so one RoPE kernel serves both
    conventions.
    """
    num_rotated = heads.num_heads + heads.num_kv_heads
    outputs = torch.arange(heads.num_qkv_heads * heads.head_dim)
    rotated, values = outputs.tensor_split([num_rotated * heads.head_dim])
    return torch.cat([rotated.view(num_rotated, -1, 2).mT.flatten(), values])
