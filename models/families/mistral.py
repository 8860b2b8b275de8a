"""Mistral: a sliding window in all layers or in some. Ministral 3 scales queries by position."""

from typing import Any

from eyrie.models.families import llama
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.rope import QueryScaling
from eyrie.models.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    spec = _plain_decoder(config, "mistral", "ministral3")
    spec = spec.with_attention(attention_range=AttentionRange(config.sliding_window))
    if rate := config.rope_parameters.get("llama_4_scaling_beta"):
        period = config.rope_parameters["original_max_position_embeddings"]
        return spec.with_rope(query_scaling=QueryScaling(rate, period))
    return spec


def describe_alternating(config: Any) -> DecoderSpec:
    spec = _plain_decoder(config, "ministral")
    return llama.with_windows(spec, config.layer_types, config.sliding_window)


def _plain_decoder(config: Any, *model_types: str) -> DecoderSpec:
    """Only a config that was translated from Mistral's own format has `rope_interleave`."""
    is_interleaved = getattr(config, "rope_interleave", False)
    return llama.plain_decoder(config, *model_types).with_rope(is_interleaved=is_interleaved)
