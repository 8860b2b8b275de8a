"""Llama, and the plain decoder that every other family starts from."""

from collections.abc import Sequence
from typing import Any

from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange, HeadShape
from eyrie.models.layers.attention import AttentionSpec
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.rope import RopeSpec
from eyrie.models.spec import DecoderSpec, LayerSpec, TensorNames

# Dynamic kinds depend on the longest position in a call, so chunking would change the answer.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def describe(config: Any) -> DecoderSpec:
    mlp, bias = DenseMlpSpec(config.intermediate_size, config.mlp_bias), config.attention_bias
    return (
        plain_decoder(config, "llama")
        .with_layers(mlp=mlp)
        .with_attention(qkv_bias=bias, out_bias=bias)
    )


def plain_decoder(config: Any, *model_types: str) -> DecoderSpec:
    """Full attention and a dense MLP, without biases, from a config of one of the `model_types`."""
    if config.model_type not in model_types:
        raise CheckpointError(
            f"a {config.model_type!r} decoder is not supported here, only {', '.join(model_types)}"
        )
    if config.hidden_act != "silu":
        raise CheckpointError(f"activation {config.hidden_act!r} is not supported, only 'silu'")
    for name in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads"):
        if getattr(config, name) < 1:
            raise CheckpointError(f"{name} is {getattr(config, name)}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise CheckpointError(
            f"{config.num_attention_heads} heads cannot share {config.num_key_value_heads} KV heads"
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = HeadShape(config.num_attention_heads, config.num_key_value_heads, head_dim)
    layer = LayerSpec(
        AttentionSpec(heads, read_rope(config, head_dim)), DenseMlpSpec(config.intermediate_size)
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        max_positions=_max_positions(config),
        layers=(layer,) * config.num_hidden_layers,
        names=TensorNames(is_tied=getattr(config, "tie_word_embeddings", False)),
    )


def with_windows(spec: DecoderSpec, layer_types: Sequence[str], window: int | None) -> DecoderSpec:
    if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise CheckpointError(f"layers of type {min(unknown)!r} are not supported")
    sliding = {number for number, kind in enumerate(layer_types) if kind == "sliding_attention"}
    return spec.with_attention(sliding.__contains__, attention_range=AttentionRange(window))


def _max_positions(config: Any) -> int:
    """People turn YaRN on by adding it to a config, and leave the old limit in place."""
    rope, limit = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] != "yarn" or not rope.get("factor"):
        return limit
    return max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))


def read_rope(config: Any, head_dim: int) -> RopeSpec:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    kind = config.rope_parameters["rope_type"]
    if kind not in _STATIC_ROPE_TYPES:
        supported = ", ".join(_STATIC_ROPE_TYPES)
        raise CheckpointError(f"rotary scaling {kind!r} is not supported, only {supported}")
    rope = LlamaRotaryEmbedding(config)
    if (num_rotated := 2 * len(rope.inv_freq)) != head_dim:
        raise CheckpointError(
            f"it rotates {num_rotated} of a head's {head_dim} dimensions, not all"
        )
    return RopeSpec(tuple(rope.inv_freq.tolist()), float(rope.attention_scaling))
