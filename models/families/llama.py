"""Llama: a text-only family, and the decoder inside others."""

from typing import Any

import torch

from eyrie.models.errors import CheckpointError
from eyrie.models.spec import DecoderSpec, TensorNames

# Dynamic kinds depend on the longest position in a call, so chunking would change the answer.
_STATIC_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


def describe(config: Any, names: TensorNames | None = None) -> DecoderSpec:
    """The decoder that a transformers `LlamaConfig` stands for."""
    if config.model_type != "llama":
        raise CheckpointError(f"a {config.model_type!r} decoder is not supported, only 'llama'")
    if config.hidden_act != "silu":
        raise CheckpointError(f"activation {config.hidden_act!r} is not supported, only 'silu'")
    frequencies, scale = _rotary(config)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        rotary_frequencies=tuple(frequencies.tolist()),
        rotary_scale=scale,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        names=names or TensorNames(is_tied=config.tie_word_embeddings),
    )


def _rotary(config: Any) -> tuple[torch.Tensor, float]:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    kind = config.rope_parameters["rope_type"]
    if kind not in _STATIC_ROTARY_KINDS:
        supported = ", ".join(_STATIC_ROTARY_KINDS)
        raise CheckpointError(f"rotary scaling {kind!r} is not supported, only {supported}")
    rotary = LlamaRotaryEmbedding(config)
    return rotary.inv_freq, float(rotary.attention_scaling)
