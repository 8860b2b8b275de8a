"""Mistral Small 4 and Large 3: latent attention, and experts beside a shared one."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from eyrie.models.errors import CheckpointError
from eyrie.models.families import llama, qwen3
from eyrie.models.layers.latent_attention import LatentAttentionSpec
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.rope import QueryScaling
from eyrie.models.spec import DecoderSpec, Mlp


def describe(config: Any) -> DecoderSpec:
    """`mscale_all_dim` does not scale the scores.

    transformers does scale them by it, as DeepSeek's models need. Mistral's own files say that
    these models do not, and they lose accuracy if they are.
    """
    if (config.topk_group or 1) < (config.n_group or 1):
        raise CheckpointError(f"routing within {config.n_group} groups of experts is not supported")
    rotary = deepcopy(config)  # as if a head were only its rotating part
    rotary.head_dim, rotary.rope_parameters["partial_rotary_factor"] = config.qk_rope_head_dim, 1.0
    rope = replace(
        llama.read_rope(rotary, rotary.head_dim), is_interleaved=bool(config.rope_interleave)
    )
    if rate := config.rope_parameters.get("llama_4_scaling_beta"):
        period = config.rope_parameters["original_max_position_embeddings"]
        rope = replace(rope, query_scaling=QueryScaling(rate, period))
    attention = LatentAttentionSpec(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.v_head_dim,
        rope,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    size, is_normalised = config.moe_intermediate_size, bool(config.norm_topk_prob)
    moe = MoeSpec(
        qwen3.MoeSpec(config.n_routed_experts, config.num_experts_per_tok, size, is_normalised),
        DenseMlpSpec(config.n_shared_experts * size, name="mlp.shared_experts"),
        config.routed_scaling_factor,
    )
    spec = llama.plain_decoder(rotary, "mistral4").with_layers(mixer=attention)
    return spec.with_layers(lambda number: number >= (config.first_k_dense_replace or 0), mlp=moe)


@dataclass(frozen=True)
class MoeSpec(qwen3.SharedExpertSpec):
    routed_scale: float

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        routed, shared = self.routed.load(layer, hidden_size), self.shared.load(layer, hidden_size)
        return lambda hidden: shared(hidden).add(routed(hidden), alpha=self.routed_scale)
