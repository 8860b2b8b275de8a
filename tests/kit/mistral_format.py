"""Saves transformers' models as Mistral publishes its own: params.json and consolidated files."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.kit.quantized import Rounded, formats

_NAMES = [
    (r"^model\.(language_model\.)?", ""),
    (r"^embed_tokens", "tok_embeddings"),
    (r"^lm_head", "output"),
    (r"^fc", "eagle_linear"),
    (r"^vision_tower", "vision_encoder"),
    (r"^multi_modal_projector\.norm", "pre_mm_projector_norm"),
    (r"^multi_modal_projector\.patch_merger", "patch_merger"),
    (r"^multi_modal_projector\.linear_1", "vision_language_adapter.w_in"),
    (r"^multi_modal_projector\.linear_2", "vision_language_adapter.w_out"),
    (r"input_layernorm", "attention_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"self_attn", "attention"),
    (r"\.(kv|[qkvo])(_[ab])?_proj", r".w\1\2"),
    (r"_a_layernorm", "_a_norm"),
    (r"mlp\.(gate\.|experts|shared_experts)", r"\1"),
    (r"\.mlp\.", ".feed_forward."),
    (r"gate_proj", "w1"),
    (r"down_proj", "w2"),
    (r"up_proj", "w3"),
]
_QUANTIZED = re.compile(r"^layers.*\.w(?!eight)|^eagle_linear")


def params_of(config):
    text = config.get_text_config()
    rope = text.rope_parameters
    params = {
        "dim": text.hidden_size,
        "n_layers": text.num_hidden_layers,
        "head_dim": text.head_dim,
        "hidden_dim": text.intermediate_size,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "rope_theta": rope["rope_theta"],
        "norm_eps": text.rms_norm_eps,
        "vocab_size": text.vocab_size,
        "tied_embeddings": config.tie_word_embeddings,
        "max_position_embeddings": text.max_position_embeddings,
        "sliding_window": getattr(text, "sliding_window", None),
    }
    for name in "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim":
        params[name] = getattr(text, name, None)
    if text.model_type == "ministral":
        sliding = (kind == "sliding_attention" for kind in text.layer_types[:4])
        params["sliding_window"] = [text.sliding_window if each else None for each in sliding]
    if rope["rope_type"] == "yarn":
        trained = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
        params["yarn"] = trained | {
            "factor": rope["factor"],
            "beta": rope.get("beta_fast", 32),
            "alpha": rope.get("beta_slow", 1),
            "apply_scale": "attention_factor" not in rope,
        }
        params["llama_4_scaling"] = trained | {"beta": rope["llama_4_scaling_beta"]}
    has_experts = getattr(text, "first_k_dense_replace", 999) < text.num_hidden_layers
    params["moe"] = _experts_of(text) if has_experts else None
    params["vision_encoder"] = _tower_of(config) if config is not text else None
    return params


def _experts_of(text):
    return {
        "expert_parallel": 1,
        "route_every_n": 1,
        "first_k_dense_replace": text.first_k_dense_replace,
        "num_experts": text.n_routed_experts,
        "num_experts_per_tok": text.num_experts_per_tok,
        "routed_scale": text.routed_scaling_factor,
        "expert_hidden_dim": text.moe_intermediate_size,
        "num_shared_experts": text.n_shared_experts,
    }


def _tower_of(config):
    tower = config.vision_config
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    params = {name: getattr(tower, name) for name in (*names, "image_size", "patch_size")}
    params |= {"rope_theta": tower.rope_parameters["rope_theta"], "image_token_id": 10}
    if config.model_type == "llava":  # Pixtral 12B says nothing of its projector
        return params
    return params | {
        "mm_projector_id": "patch_merge",
        "spatial_merge_size": config.spatial_merge_size,
        "add_pre_mm_projector_layer_norm": True,
        "adapter_bias": False,
    }


def _renamed(state):
    """Views of the tensors, with a matrix for each expert."""
    for name, tensor in state.items():
        parts = {name: tensor}
        if tensor.ndim == 3:
            stem, _, kind = name.rpartition(".")
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            parts = {
                f"{stem}.{number}.{each}.weight": matrix
                for number, expert in enumerate(tensor)
                for each, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True)
            }
        for key, part in parts.items():
            for pattern, replacement in _NAMES:
                key = re.sub(pattern, replacement, key)
            yield key, part


def _rows_in_pairs(num_rows, head_dim):
    """Row 2i of a head is transformers' row i, and row 2i + 1 is the one half a head later."""
    within = [at // 2 + at % 2 * head_dim // 2 for at in range(head_dim)]
    return [start + at for start in range(0, num_rows, head_dim) for at in within]


def _quantize(name, matrix, quantization):
    """The module's tensors, and the matrix that they stand for."""
    scheme, to_tensors, _ = formats()[quantization]
    rounded = Rounded(matrix, scheme)
    stored = to_tensors(rounded)
    if quantization == "fp8 by tensor":
        stored |= {"qscale_weight": stored.pop("weight_scale"), "qscale_act": torch.tensor(0.1)}
    stem = name.removesuffix("weight")
    return {stem + key: tensor for key, tensor in stored.items()}, rounded.dequantized


def save_as_mistral_does(folder, config, state, quantization=None, num_shards=1):
    """With `quantization`, the tensors of `state` are rounded in place to what is saved."""
    tensors, params = {}, params_of(config)
    for name, tensor in _renamed(state):
        rows = slice(None)
        if re.search(r"\.w[qk]\.", name):
            section = config.vision_config if "vision" in name else config.get_text_config()
            rows = _rows_in_pairs(len(tensor), section.head_dim)
        if quantization and _QUANTIZED.search(name):
            stored, tensor[rows] = _quantize(name, tensor[rows].clone(), quantization)
            tensors |= stored
        elif not (name == "output.weight" and config.tie_word_embeddings):
            tensors[name] = tensor[rows].clone()
    if quantization == "fp8 by tensor":
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    elif quantization:
        params["quantization_config"] = formats()[quantization][2]
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    _save_shards(folder, tensors, num_shards)
    return folder


def _save_shards(folder, tensors, count):
    if count == 1:
        save_file(tensors, folder / "consolidated.safetensors")
        return
    names, weight_map = sorted(tensors), {}
    for number in range(count):
        file = f"consolidated-{number + 1:05}-of-{count:05}.safetensors"
        own = names[number * len(names) // count : (number + 1) * len(names) // count]
        save_file({name: tensors[name] for name in own}, folder / file)
        weight_map |= dict.fromkeys(own, file)
    index = {"weight_map": weight_map}
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps(index))
