"""Qwen3: each query and key head is normalised. Qwen3-MoE has experts in place of the MLP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eyrie.models.families import llama
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.layers.moe import load_experts
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec, Mlp


def describe(config: Any) -> DecoderSpec:
    return llama.with_windows(dense_decoder(config), config.layer_types, config.sliding_window)


def describe_moe(config: Any) -> DecoderSpec:
    spec = dense_decoder(config).with_attention(
        attention_range=AttentionRange(config.sliding_window)
    )
    return with_experts(spec, config, norm_topk_prob=config.norm_topk_prob)


def dense_decoder(config: Any) -> DecoderSpec:
    spec = llama.plain_decoder(config, "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")
    bias = config.attention_bias
    return spec.with_attention(head_norm="learnt", qkv_bias=bias, out_bias=bias)


def with_experts(spec: DecoderSpec, config: Any, norm_topk_prob: bool) -> DecoderSpec:
    step, count = config.decoder_sparse_step, config.num_experts
    sparse = set(range(step - 1, spec.num_layers, step) if count else ())
    sparse -= set(config.mlp_only_layers)
    mlp = MoeSpec(count, config.num_experts_per_tok, config.moe_intermediate_size, norm_topk_prob)
    return spec.with_layers(sparse.__contains__, mlp=mlp)


@dataclass(frozen=True)
class MoeSpec:
    """Each chosen expert's output is weighted by its probability in a softmax over all experts."""

    num_experts: int
    top_k: int
    intermediate_size: int
    norm_topk_prob: bool  # the routing weights are scaled to a sum of 1

    @property
    def active_size(self) -> int:
        return self.top_k * self.intermediate_size

    @property
    def total_size(self) -> int:
        return self.num_experts * self.intermediate_size

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        router = layer.router(hidden_size, "mlp.gate", self.num_experts)
        stored = layer.under("mlp.experts")
        # Checkpoints store the stacks either way round. As in transformers, the shape tells which.
        is_transposed = "down_proj" in stored and stored["down_proj"].shape[-2] != hidden_size
        experts = load_experts(
            stored, self.num_experts, hidden_size, self.intermediate_size, is_transposed
        )

        def forward(hidden: Tensor) -> Tensor:
            routing_weights, expert_ids = (
                router(hidden).softmax(-1, dtype=torch.float32).topk(self.top_k)
            )
            if self.norm_topk_prob:
                routing_weights = routing_weights / routing_weights.sum(-1, keepdim=True)
            outputs = experts(hidden[:, None].expand(-1, self.top_k, -1), expert_ids)
            return (outputs * routing_weights.to(hidden.dtype)[..., None]).sum(1)

        return forward


@dataclass(frozen=True)
class SharedExpertSpec:
    """Those experts, and one that every token passes through. A subclass's `load` adds them up."""

    routed: MoeSpec
    shared: DenseMlpSpec

    @property
    def active_size(self) -> int:
        return self.routed.active_size + self.shared.active_size

    @property
    def total_size(self) -> int:
        return self.routed.total_size + self.shared.total_size
