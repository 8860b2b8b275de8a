"""Gemma 4's decoder layer. Each branch has a norm before it and a norm after it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from eyrie.models.attention import QKV, ForwardContext, HeadNorms
from eyrie.models.kv_cache import HeadShape, KVCacheSpec
from eyrie.models.layers.mlp import GatedMlp
from eyrie.models.layers.moe import load_experts
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.rope import RopeSpec
from eyrie.models.spec import DecoderSpec, Mlp


class Gemma4Layer:
    def __init__(self, weights: Weights, decoder: DecoderSpec, number: int) -> None:
        spec, size, eps = decoder.layers[number], decoder.hidden_size, decoder.norm_eps
        weights, self.number = weights.under(f"layers.{number}"), number
        self._input_norm, self._post_attention_norm, self._post_mlp_norm = (
            RMSNorm(weights, f"{name}_layernorm", size, eps)
            for name in ("input", "post_attention", "post_feedforward")
        )
        self._mixer = spec.mixer.load(weights, decoder, number, size)
        self._mlp = spec.mlp.load(weights, size)
        self._scalar, self._sharding = weights.vector("layer_scalar", 1), weights.sharding
        inputs = decoder.per_layer_inputs
        self._input_gate = PerLayerInputGate(weights, size, inputs.size, eps) if inputs else None

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        mixed = self._mixer.out(self._mixer.mix(self._input_norm(hidden), context))
        hidden = self._post_attention_norm.norm_and_add(hidden, self._sharding.sum(mixed))
        if self._input_gate is None:
            return self._post_mlp_norm.norm_and_add(hidden, self._mlp(hidden), self._scalar)
        hidden = self._post_mlp_norm.norm_and_add(hidden, self._mlp(hidden))
        gated = self._input_gate(hidden, context.per_layer_inputs[self.number])
        return self._input_gate.norm.norm_and_add(hidden, gated, self._scalar)

    def as_dense(self) -> None:
        return None


class PerLayerInputGate:
    """A gated MLP with the layer's own input in the place of the up projection."""

    def __init__(self, layer: Weights, hidden_size: int, size: int, eps: float) -> None:
        self._gate = layer.linear(hidden_size, {"per_layer_input_gate": size})
        self._down = layer.linear(size, {"per_layer_projection": hidden_size})
        self._activation = layer.backend.gelu_and_mul
        self.norm = RMSNorm(layer, "post_per_layer_input_norm", hidden_size, eps)

    def __call__(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return self._down(self._activation(torch.cat([self._gate(hidden), inputs], 1)))


@dataclass(frozen=True)
class Gemma4AttentionSpec:
    """A `MixerSpec`. Queries, keys and values all have norms, and scores are not scaled."""

    cache: KVCacheSpec
    rope: RopeSpec
    bias: bool
    has_v_proj: bool  # without it, the values are the keys before their norm and rotation

    @property
    def projected_heads(self) -> HeadShape:
        heads = self.cache.heads
        return heads if self.cache.source is None else heads._replace(num_kv_heads=0)

    def num_weights(self, hidden_size: int) -> int:
        heads = self.projected_heads
        return hidden_size * (heads.num_qkv_heads + heads.num_heads) * heads.head_dim

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "Gemma4Attention":
        return Gemma4Attention(layer.under("self_attn"), self, decoder, number)


class Gemma4Attention:
    def __init__(
        self, weights: Weights, spec: Gemma4AttentionSpec, decoder: DecoderSpec, number: int
    ) -> None:
        heads, self._number = spec.projected_heads, number
        self._project = HeadProjection(weights, spec, decoder, heads)
        size = weights.sharding.heads(heads.num_heads, heads.head_dim)
        self.out = weights.linear(size, {"o_proj": decoder.hidden_size}, spec.bias)

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        return context.metadata[self._number].attend(self._number, self._project(hidden, context))


class HeadProjection:
    """Projects a layer's queries, or its keys and values, or both: whichever `heads` has."""

    def __init__(
        self, weights: Weights, spec: Gemma4AttentionSpec, decoder: DecoderSpec, heads: HeadShape
    ) -> None:
        q, kv = (weights.sharding.heads(count, heads.head_dim) for count in heads[:2])
        splits, order = {"q_proj": q, "k_proj": kv, "v_proj": kv}, None
        if kv.size and not spec.has_v_proj:
            del splits["v_proj"]
            order = torch.cat([torch.arange(q.size + kv.size), q.size + torch.arange(kv.size)])
        stored = {name: split for name, split in splits.items() if split.size}
        self._linear = weights.linear(decoder.hidden_size, stored, spec.bias, order)
        ones = weights.device_config.put(torch.ones(heads.head_dim))
        query_scale, key_scale = (
            weights.vector(f"{x}_norm.weight", heads.head_dim) if f"{x}_proj" in stored else ones
            for x in "qk"
        )
        self._norms = HeadNorms(query_scale, key_scale, decoder.norm_eps, value_scale=ones)
        own = weights.sharding.head_shape(heads)
        self._rope, self._num_heads = weights.backend.get_rope(spec.rope, own), own.num_heads

    def __call__(self, hidden: Tensor, context: ForwardContext) -> QKV:
        cos_sin = context.cos_sin(self._rope)
        heads = self._linear(hidden).view_as(cos_sin[0])
        return QKV(heads, self._num_heads, self._norms, cos_sin, scale=1.0)


@dataclass(frozen=True)
class Gemma4MlpSpec:
    """An `MlpSpec`: a dense MLP, and any experts beside it.

    It applies its own input norms. It also sums over the shards itself, since each of its two
    branches has a norm after it.
    """

    dense_size: int
    eps: float
    num_experts: int = 0
    top_k: int = 0
    expert_size: int = 0

    @property
    def active_size(self) -> int:
        return self.dense_size + self.top_k * self.expert_size

    @property
    def total_size(self) -> int:
        return self.dense_size + self.num_experts * self.expert_size

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        sharding = layer.sharding

        def norm(name: str) -> RMSNorm:
            return RMSNorm(layer, name, hidden_size, self.eps)

        gelu, before_dense = layer.backend.gelu_and_mul, norm("pre_feedforward_layernorm")
        dense = GatedMlp(layer.under("mlp"), hidden_size, self.dense_size, False, gelu)

        def run_dense(hidden: Tensor) -> Tensor:
            return sharding.sum(dense(before_dense(hidden)))

        if not self.num_experts:
            return run_dense
        route = self._load_router(layer.under("router"), hidden_size)
        shape = self.num_experts, hidden_size, self.expert_size
        experts = load_experts(layer.under("experts"), *shape, activation=gelu)
        before_experts = norm("pre_feedforward_layernorm_2")
        after_dense, after_experts = (norm(f"post_feedforward_layernorm_{n}") for n in (1, 2))

        def forward(hidden: Tensor) -> Tensor:
            routing_weights, expert_ids = route(hidden)
            outputs = experts(
                before_experts(hidden)[:, None].expand(-1, self.top_k, -1), expert_ids
            )
            routed = sharding.sum((outputs * routing_weights[..., None]).sum(1))
            return after_experts.norm_and_add(after_dense(run_dense(hidden)), routed)

        return forward

    def _load_router(
        self, weights: Weights, hidden_size: int
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """The chosen experts' weights are a softmax among them, times a scale for each expert."""
        scale = weights.device_config.put(weights.float32("scale", hidden_size) * hidden_size**-0.5)
        project = weights.router(hidden_size, "proj", self.num_experts)
        expert_scales = weights.float32("per_expert_scale", self.num_experts)
        rms_norm = weights.backend.rms_norm

        def route(hidden: Tensor) -> tuple[Tensor, Tensor]:
            logits, expert_ids = project(rms_norm(hidden, scale, self.eps)).topk(self.top_k)
            shares = logits.softmax(1, dtype=torch.float32)
            return (shares * expert_scales[expert_ids]).to(hidden.dtype), expert_ids

        return route
