"""Translates params.json to the config.json that transformers would have for the same model."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from eyrie.models.errors import CheckpointError

PARAMS_FILE = "params.json"

Json = dict[str, Any]

_UNSUPPORTED = {"dsa": "sparse attention", "kv_sharing": "shared KV", "multimodal": "audio"}
_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}

# These models read their fields under Mistral's names, and dump them under transformers'.


class _Sizes(BaseModel):
    hidden_size: int = Field(alias="dim")
    intermediate_size: int = Field(alias="hidden_dim")
    num_hidden_layers: int = Field(alias="n_layers")
    num_attention_heads: int = Field(alias="n_heads")
    num_key_value_heads: int = Field(alias="n_kv_heads")
    rms_norm_eps: float = Field(alias="norm_eps")
    hidden_act: str = Field("silu", alias="activation")
    tie_word_embeddings: bool = Field(False, alias="tied_embeddings")
    vocab_size: int


class _LatentSizes(BaseModel):
    q_lora_rank: int | None = None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class _Experts(BaseModel):
    n_routed_experts: int = Field(alias="num_experts")
    num_experts_per_tok: int
    n_shared_experts: int = Field(0, alias="num_shared_experts")
    moe_intermediate_size: int | None = Field(None, alias="expert_hidden_dim")
    first_k_dense_replace: int = 0
    routed_scaling_factor: float = Field(1.0, alias="routed_scale")
    n_group: int = Field(1, alias="num_expert_groups")
    topk_group: int = Field(1, alias="num_expert_groups_per_tok")
    # transformers has no words for other values.
    route_every_n: Literal[1] = Field(1, exclude=True)
    renorm_strategy: Literal["WEIGHTS"] = Field("WEIGHTS", exclude=True)
    use_load_balancing_bias: Literal[False] = Field(False, exclude=True)


class _Yarn(BaseModel):
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = Field(32.0, alias="beta")
    beta_slow: float = Field(1.0, alias="alpha")
    apply_scale: bool = Field(True, exclude=True)


class _QueryScaling(BaseModel):
    llama_4_scaling_beta: float = Field(alias="beta")
    original_max_position_embeddings: int


class _Tower(BaseModel):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_channels: int = 3
    image_size: int
    patch_size: int
    rope_theta: float = 10000.0
    # transformers keeps these outside the tower's config.
    image_token_id: int = Field(10, exclude=True)
    adapter_bias: bool = Field(True, exclude=True)
    mm_projector_id: Literal["", "patch_merge"] = Field("", exclude=True)
    spatial_merge_size: int = Field(1, exclude=True)
    add_pre_mm_projector_layer_norm: bool = Field(False, exclude=True)


class _Params(BaseModel):
    head_dim: int | None = None
    kv_lora_rank: int | None = None
    max_position_embeddings: int | None = None
    max_seq_len: int | None = None
    sliding_window: int | list[int | None] | None = None  # a list repeats over the layers
    rope_theta: float = 10000.0
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryScaling | None = None
    moe: _Experts | None = None
    vision_encoder: _Tower | None = None
    quantization: Json | None = None
    quantization_config: Json | None = None


def to_config(raw: Json) -> Json:
    """`rope_interleave` in the result says that the weights rotate adjacent pairs."""
    for key, feature in _UNSUPPORTED.items():
        if raw.get(key):
            raise CheckpointError(f"it has {feature} ({key}), which is not supported")
    try:
        params = _Params.model_validate(raw)
        config = _decoder(raw, params)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise CheckpointError(f"in {PARAMS_FILE}, {where}: {fault['msg']}") from None
    if params.vision_encoder:
        config = _with_tower(config, params.vision_encoder)
    if scheme := _quantization(params):
        config["quantization_config"] = scheme
    return config


def with_attention_scale(config: Json, raw: Json) -> Json:
    """config.json with the YaRN scale of the params.json beside it, which converters drop."""
    if isinstance(text_config := config.get("text_config"), dict):
        return config | {"text_config": with_attention_scale(text_config, raw)}
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    if not (isinstance(yarn := raw.get("yarn"), dict) and isinstance(config.get(key), dict)):
        return config
    scales = "attention_factor", "mscale", "mscale_all_dim"
    rope = {name: value for name, value in config[key].items() if name not in scales}
    return config | {key: rope | _yarn_scale(yarn.get("apply_scale", True))}


def _decoder(raw: Json, params: _Params) -> Json:
    sizes = _Sizes.model_validate(raw)
    config = sizes.model_dump() | _TOKEN_IDS
    config["max_position_embeddings"] = _max_positions(params)
    config |= {"rope_parameters": _rope(params), "rope_interleave": True}
    if params.kv_lora_rank:
        return config | _latent_layers(raw, params, sizes)
    if params.moe:
        raise CheckpointError("it has experts without latent attention, which is not supported")
    config["head_dim"] = params.head_dim or sizes.hidden_size // sizes.num_attention_heads
    if isinstance(params.sliding_window, list):
        return config | _alternating_layers(params.sliding_window, sizes.num_hidden_layers)
    model_type = "ministral3" if params.llama_4_scaling else "mistral"
    return config | {"model_type": model_type, "sliding_window": params.sliding_window}


def _latent_layers(raw: Json, params: _Params, sizes: _Sizes) -> Json:
    if params.yarn and params.yarn.apply_scale:
        raise CheckpointError("with latent attention, yarn.apply_scale must be false")
    all_dense = {"first_k_dense_replace": sizes.num_hidden_layers}
    mlp = params.moe.model_dump(exclude_none=True) if params.moe else all_dense
    return {"model_type": "mistral4"} | _LatentSizes.model_validate(raw).model_dump() | mlp


def _alternating_layers(windows: list[int | None], num_layers: int) -> Json:
    if len(sizes := set(windows) - {None}) != 1:
        raise CheckpointError(f"sliding_window is {windows}, but must have exactly one size")
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    layer_types = (kinds * num_layers)[:num_layers]
    return {"model_type": "ministral", "sliding_window": sizes.pop(), "layer_types": layer_types}


def _max_positions(params: _Params) -> int:
    yarn = params.yarn
    stretched = yarn and int(yarn.factor * yarn.original_max_position_embeddings)
    return params.max_position_embeddings or stretched or params.max_seq_len or 128_000


def _rope(params: _Params) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": params.rope_theta}
    if yarn := params.yarn:
        rope |= {"rope_type": "yarn"} | yarn.model_dump() | _yarn_scale(yarn.apply_scale)
    if scaling := params.llama_4_scaling:
        period = scaling.original_max_position_embeddings
        if yarn and yarn.original_max_position_embeddings != period:
            raise CheckpointError(
                f"llama_4_scaling begins at position {period} and yarn at "
                f"{yarn.original_max_position_embeddings}, but they must agree"
            )
        rope |= scaling.model_dump()
    return rope


def _yarn_scale(is_applied: bool) -> Json:
    """Without `attention_factor`, transformers computes YaRN's own."""
    return {} if is_applied else {"attention_factor": 1.0}


def _with_tower(text_config: Json, tower: _Tower) -> Json:
    merges_patches = tower.mm_projector_id == "patch_merge"
    if merges_patches != tower.add_pre_mm_projector_layer_norm:
        raise CheckpointError(
            "its projector must have both patch_merge and add_pre_mm_projector_layer_norm, "
            "or neither"
        )
    wrapper: Json = (
        {"model_type": "mistral3", "spatial_merge_size": tower.spatial_merge_size}
        if merges_patches
        else {"model_type": "llava", "vision_feature_select_strategy": "full"}
    )
    fixed = {"model_type": "pixtral", "hidden_act": "silu", "rope_interleave": True}
    return wrapper | {
        "text_config": text_config,
        "vision_config": tower.model_dump() | fixed,
        "image_token_index": tower.image_token_id,
        "multimodal_projector_bias": tower.adapter_bias,
        "vision_feature_layer": -1,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
    }


def _quantization(params: _Params) -> Json | None:
    if not (scheme := params.quantization or params.quantization_config):
        return None
    method = scheme.get("qformat_weight") or scheme.get("quant_method")
    spellings = {"fp8_e4m3": "fp8", "compressed_tensors": "compressed-tensors"}
    return scheme | {"quant_method": spellings.get(str(method), method)}
