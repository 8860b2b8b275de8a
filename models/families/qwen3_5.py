"""Qwen3.5, 3.6 and 3.8: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families import llama
from eyrie.models.families.qwen3 import MoeSpec, SharedExpertSpec
from eyrie.models.families.qwen3_vl import TimestampedQwenVL, with_interleaved_mrope
from eyrie.models.layers.attention import AttentionSpec
from eyrie.models.layers.delta_net import DeltaNetLayer, DeltaNetSpec
from eyrie.models.layers.gated_attention import GatedAttentionSpec
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec, LayerSpec, Mlp, MlpSpec, MtpHeadSpec, TensorNames
from eyrie.models.state_cache import StateShape

END_OF_TURN = "<|im_end|>"  # its smaller models' configs name only the end of a document
_RENAMES = (
    # Text-only checkpoints come with and without the prefix, and some fine-tunes repeat it.
    (r"^model\.(language_model\.)+", "model."),
    (r"^visual\.", "model.visual."),
    (r"^model\.mtp\.", "mtp."),
)
# Every norm but the delta net's own, and the tower's.
_ZERO_CENTRED = r"(?!model\.visual\.)(?!.*\.linear_attn\.).*norm\w*\.weight"


def describe(config: Any) -> DecoderSpec:
    return _describe(config, DenseMlpSpec(config.get_text_config().intermediate_size))


def describe_moe(config: Any) -> DecoderSpec:
    text = config.get_text_config()
    routed = MoeSpec(text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size, True)
    shared = DenseMlpSpec(text.shared_expert_intermediate_size, name="mlp.shared_expert")
    return _describe(config, GatedSharedExpertSpec(routed, shared))


def _describe(config: Any, mlp: MlpSpec) -> DecoderSpec:
    text = config.get_text_config()
    spec = _decoder_of_rotated_parts(text)
    plain = spec.layers[0].mixer
    assert isinstance(plain, AttentionSpec)
    heads = plain.heads._replace(head_dim=text.head_dim)
    state = StateShape(
        text.linear_num_key_heads,
        text.linear_num_value_heads,
        text.linear_key_head_dim,
        text.linear_value_head_dim,
        text.linear_conv_kernel_dim,
    )
    full = LayerSpec(GatedAttentionSpec(heads, plain.rope, text.attention_bias), mlp)
    linear = LayerSpec(DeltaNetSpec(state), mlp, layer_class=DeltaNetLayer)
    kinds = {"full_attention": full, "linear_attention": linear}
    if unknown := set(text.layer_types) - set(kinds):
        raise CheckpointError(f"layers of type {min(unknown)!r} are not supported")
    if "full_attention" not in text.layer_types:
        raise CheckpointError("it has no layer of type 'full_attention'")
    if (gate := getattr(text, "output_gate_type", "silu")) not in ("silu", "swish"):
        raise CheckpointError(f"output_gate_type {gate!r} is not supported, only 'silu' or 'swish'")
    is_tied = config.tie_word_embeddings or text.tie_word_embeddings
    has_usual_head = getattr(text, "mtp_num_hidden_layers", 1) == 1 and not getattr(
        text, "mtp_use_dedicated_embeddings", False
    )
    return replace(
        spec,
        layers=tuple(kinds[kind] for kind in text.layer_types),
        names=TensorNames(is_tied=is_tied, renames=_RENAMES, zero_centred=_ZERO_CENTRED),
        mtp=MtpHeadSpec(full, "mtp.") if has_usual_head else None,
    )


def _decoder_of_rotated_parts(text: Any) -> DecoderSpec:
    """A plain decoder whose heads are only the part that rotates, which has the same RoPE."""
    rope, narrow = text.rope_parameters, copy(text)
    narrow.head_dim = int(text.head_dim * rope.get("partial_rotary_factor", 1))
    if narrow.head_dim % 2 or text.head_dim % 2 or not 0 < narrow.head_dim <= text.head_dim:
        raise CheckpointError(f"it cannot rotate {narrow.head_dim} of {text.head_dim} dimensions")
    narrow.rope_parameters = rope | {"partial_rotary_factor": 1.0}
    narrow.intermediate_size = 0  # a config with experts has none
    spec = llama.plain_decoder(narrow, "qwen3_5_text", "qwen3_5_moe_text")
    return with_interleaved_mrope(spec, rope.get("mrope_section", (11, 11, 10)))


class GatedSharedExpertSpec(SharedExpertSpec):
    """The shared expert is weighted by a gate of its own."""

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        routed, shared = (part.load(layer, hidden_size) for part in (self.routed, self.shared))
        gate = layer.router(hidden_size, "mlp.shared_expert_gate", 1)

        def forward(hidden: Tensor) -> Tensor:
            return routed(hidden).addcmul(gate(hidden).sigmoid(), shared(hidden))

        return forward


class Qwen3_5(TimestampedQwenVL):
    """The tower is Qwen3-VL's, without deepstack embeddings."""

    @staticmethod
    def has_tower(config: Mapping[str, Any]) -> bool:
        """A checkpoint that was stripped of its tower may still have the tower's config."""
        is_causal_lm = any("ForCausalLM" in name for name in config.get("architectures") or ())
        is_stripped = is_causal_lm or config.get("language_model_only")
        return bool(config.get("vision_config")) and not is_stripped
