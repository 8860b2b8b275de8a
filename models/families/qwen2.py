"""Qwen2 and Qwen2.5: queries, keys and values always have biases, and the output never has."""

from typing import Any

from eyrie.models.families import llama
from eyrie.models.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    spec = llama.plain_decoder(config, "qwen2", "qwen2_5_vl_text").with_attention(qkv_bias=True)
    return llama.with_windows(spec, config.layer_types, config.sliding_window)
