"""What every format's reader returns, and the steps that the readers share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from eyrie.models.drafters.chain import EagleDrafter
from eyrie.models.drafters.interface import Drafter
from eyrie.models.drafters.spec import DrafterSpec
from eyrie.models.errors import CheckpointError
from eyrie.models.families import llama, qwen3
from eyrie.models.loading.configs import parse_config
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.spec import DecoderSpec


@dataclass(frozen=True)
class DrafterConfig:
    spec: DrafterSpec
    # Takes the weights, the spec, the number of pages and their size.
    drafter: Callable[[Weights, Any, int, int], Drafter] = EagleDrafter
    num_speculative_tokens: int = 3
    quantization: QuantizationConfig | None = None


def parse_layers(raw: dict[str, Any], model_type: str) -> Any:
    """transformers' config for a drafter's layers, without M-RoPE."""
    raw = raw | {"model_type": model_type}
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := raw.get(key), dict):
            # Given settings for each type of layer, speculators trains all on the sliding ones.
            rope = rope.get("sliding_attention", rope)
            raw[key] = {k: v for k, v in rope.items() if "mrope" not in k and v != "mrope"}
    if not (raw.get("head_dim") and raw.get("num_attention_heads") and raw.get("hidden_size")):
        return parse_config(raw)
    # Llama's config wants a width that the heads divide, even when it is told their size.
    config = parse_config(raw | {"hidden_size": raw["num_attention_heads"]})
    config.hidden_size = raw["hidden_size"]
    return config


def read_decoder(raw: dict[str, Any], model_type: str) -> DecoderSpec:
    if model_type not in ("llama", "qwen3"):
        raise CheckpointError(f"its layers are of type {model_type!r}, not 'llama' or 'qwen3'")
    config = parse_layers(raw, model_type)
    spec = llama.describe(config) if model_type == "llama" else qwen3.dense_decoder(config)
    layer_types = getattr(config, "layer_types", None) or ()
    return llama.with_windows(spec, layer_types, getattr(config, "sliding_window", None))


def layer_type_of(tensors: Collection[str]) -> str:
    return "qwen3" if "layers.0.self_attn.q_norm.weight" in tensors else "llama"
