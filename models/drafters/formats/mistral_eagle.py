"""The first EAGLE in Mistral's own format: params.json and consolidated.safetensors."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from eyrie.models.drafters.formats import flat_eagle
from eyrie.models.drafters.formats.drafter_config import DrafterConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.rope import QueryScaling
from eyrie.models.spec import DecoderSpec

CONFIG = "params.json"
WEIGHTS = "consolidated.safetensors"
RENAMES = (
    (r"^eagle_linear\.", "fc."),
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"\.attention\.w([qkvo])\.", r".self_attn.\1_proj."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
    (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
)


class _Layers(BaseModel):
    """The fields are read under Mistral's names, and dumped under transformers'."""

    hidden_size: int = Field(alias="dim")
    intermediate_size: int = Field(alias="hidden_dim")
    num_hidden_layers: int = Field(alias="n_layers")
    num_attention_heads: int = Field(alias="n_heads")
    num_key_value_heads: int = Field(alias="n_kv_heads")
    rms_norm_eps: float = Field(alias="norm_eps")
    head_dim: int | None = None
    vocab_size: int
    sliding_window: int | None = None


class _Yarn(BaseModel):
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = Field(32, alias="beta")
    beta_slow: float = Field(1, alias="alpha")
    apply_scale: bool = Field(True, exclude=True)


class _Growth(BaseModel):
    beta: float
    original_max_position_embeddings: int


class _Positions(BaseModel):
    rope_theta: float = 10000
    yarn: _Yarn | None = None
    llama_4_scaling: _Growth | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.has(CONFIG) and not checkpoint.has("config.json")


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    if raw.get("moe") or raw.get("kv_lora_rank"):
        raise CheckpointError("it has experts or latent attention, which are not supported")
    positions = _Positions.model_validate(raw)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": positions.rope_theta}
    config = _Layers.model_validate(raw).model_dump() | {"model_type": "mistral"}
    if yarn := positions.yarn:
        rope |= yarn.model_dump() | {"rope_type": "yarn"}
        rope |= {} if yarn.apply_scale else {"attention_factor": 1.0}
        config["max_position_embeddings"] = int(yarn.factor * yarn.original_max_position_embeddings)
    drafter_config = flat_eagle.read(config | {"rope_parameters": rope}, target, tensors)

    decoder = drafter_config.spec.decoder.with_rope(is_interleaved=True)
    if scaling := positions.llama_4_scaling:
        growth = QueryScaling(scaling.beta, scaling.original_max_position_embeddings)
        decoder = decoder.with_rope(query_scaling=growth)
    return replace(drafter_config, spec=replace(drafter_config.spec, decoder=decoder))
