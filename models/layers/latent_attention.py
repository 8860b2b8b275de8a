"""Multi-head latent attention (MLA), which caches one latent and one rotary key for each token.

`kv_b_proj` would expand a latent into every head's key and value. Its key half is applied to the
queries instead, and its value half to the attended latents, so all heads share one KV head.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eyrie.models.attention import AttentionInputs, ForwardContext
from eyrie.models.kv_cache import HeadShape, KVCacheSpec
from eyrie.models.layers.norm import Norm, RMSNorm, identity
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.matrix import to_dense
from eyrie.models.rope import RopeSpec, rotate
from eyrie.models.spec import DecoderSpec


@dataclass(frozen=True)
class LatentAttentionSpec:
    """A `MixerSpec`. A query or key head is `nope_dim` elements, and then those that rotate."""

    num_heads: int
    q_lora_rank: int | None  # None if the queries have one plain projection
    kv_lora_rank: int
    nope_dim: int
    value_dim: int
    rope: RopeSpec
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def query_size(self) -> int:
        return self.num_heads * (self.nope_dim + self.rope_dim)

    @property
    def cache(self) -> KVCacheSpec:
        heads = HeadShape(self.num_heads, 1, self.kv_lora_rank + self.rope_dim)
        return KVCacheSpec(heads, latent_size=self.kv_lora_rank)

    def num_weights(self, hidden_size: int) -> int:
        rank = self.q_lora_rank
        query = rank * (hidden_size + self.query_size) if rank else hidden_size * self.query_size
        kv_b = self.kv_lora_rank * self.num_heads * (self.nope_dim + self.value_dim)
        kv_a_and_out = self.kv_lora_rank + self.rope_dim + self.num_heads * self.value_dim
        return query + kv_b + hidden_size * kv_a_and_out

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "LatentAttention":
        return LatentAttention(layer.under("self_attn"), self, decoder, number, input_size)


class LatentAttention:
    def __init__(
        self,
        weights: Weights,
        spec: LatentAttentionSpec,
        decoder: DecoderSpec,
        number: int,
        input_size: int,
    ) -> None:
        self._spec, self._number = spec, number
        rank, eps, backend = spec.kv_lora_rank, decoder.norm_eps, weights.backend
        heads = weights.sharding.heads(spec.num_heads)
        self._num_heads = heads.size
        self._q_a: Norm = identity
        if q_rank := spec.q_lora_rank:
            q_a = weights.linear(input_size, {"q_a_proj": q_rank}, spec.qkv_bias)
            q_norm = RMSNorm(weights, "q_a_layernorm", q_rank, eps)
            self._q_a = lambda hidden: q_norm(q_a(hidden))
        self._q_b = weights.linear(
            q_rank or input_size,
            {"q_b_proj" if q_rank else "q_proj": heads.times(spec.nope_dim + spec.rope_dim)},
            order=_deinterleaving_order(spec, heads.size, spec.nope_dim),
        )
        self._kv_a = weights.linear(
            input_size,
            {"kv_a_proj_with_mqa": rank + spec.rope_dim},
            spec.qkv_bias,
            order=_deinterleaving_order(spec, 1, rank),
        )
        self._kv_norm = RMSNorm(weights, "kv_a_layernorm", rank, eps)

        # Quantised scales run along the latent, which the key half does not sum over.
        kv_b_size = heads.times(spec.nope_dim + spec.value_dim)
        kv_b = weights.linear_method.load(weights.under("kv_b_proj"), rank, kv_b_size).matrix
        by_head = to_dense(kv_b).unflatten(0, (heads.size, -1))
        self._absorb_keys = backend.make_head_linear(by_head[:, : spec.nope_dim].mT)
        self._expand_values = backend.make_head_linear(by_head[:, spec.nope_dim :])

        attended_size = heads.times(spec.value_dim)
        self.out = weights.linear(attended_size, {"o_proj": decoder.hidden_size}, spec.out_bias)
        unscaled = replace(spec.rope, query_scaling=None)  # which applies to the whole query
        self._rope = backend.get_rope(unscaled, HeadShape(1, 1, spec.rope_dim))

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        spec, metadata = self._spec, context.metadata[self._number]
        cos, sin = (factors[:, :1] for factors in context.cos_sin(self._rope))
        heads = self._q_b(self._q_a(hidden)).unflatten(1, (self._num_heads, -1))
        plain, rotary = heads.split_with_sizes([spec.nope_dim, spec.rope_dim], -1)
        queries = torch.cat([self._absorb_keys(plain), rotate(rotary, cos, sin)], -1)
        if scaling := spec.rope.query_scaling:
            queries.mul_(scaling.at(metadata.positions))
        latent, rotary = self._kv_a(hidden).split_with_sizes([spec.kv_lora_rank, spec.rope_dim], -1)
        keys = torch.cat([self._kv_norm(latent)[:, None], rotate(rotary[:, None], cos, sin)], -1)

        scale = (spec.nope_dim + spec.rope_dim) ** -0.5
        inputs = AttentionInputs(queries, keys, None, scale)
        latents = metadata.store_and_attend(self._number, inputs)
        return self._expand_values(latents.unflatten(1, (self._num_heads, -1))).flatten(1)


def _deinterleaving_order(spec: LatentAttentionSpec, num_heads: int, plain: int) -> Tensor | None:
    """Puts the adjacent pairs that follow each head's `plain` elements half their part apart."""
    if not spec.rope.is_interleaved:
        return None
    outputs = torch.arange(num_heads * (plain + spec.rope_dim)).view(num_heads, -1)
    rotated = outputs[:, plain:].unflatten(1, (-1, 2)).mT.flatten(1)
    return torch.cat([outputs[:, :plain], rotated], 1).flatten()
