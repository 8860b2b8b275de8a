"""The params.json of Mistral's published models, and the tensors that their files hold."""

import torch

_FP8 = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
_BY_BLOCK = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1540,
    "patch_size": 14,
    "mm_projector_id": "patch_merge",
    "spatial_merge_size": 2,
    "add_pre_mm_projector_layer_norm": True,
    "adapter_bias": False,
}
_YARN = {"original_max_position_embeddings": 8192, "apply_scale": False, "beta": 32, "alpha": 1}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 4, "num_shared_experts": 1}
_BOTH = {
    "vocab_size": 131072,
    "norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "llama_4_scaling": {"original_max_position_embeddings": 8192, "beta": 0.1},
    "vision_encoder": _TOWER,
}
LARGE_3_BF16 = _BOTH | {
    "dim": 7168,
    "n_layers": 61,
    "head_dim": 192,
    "hidden_dim": 16384,
    "n_heads": 128,
    "n_kv_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "max_position_embeddings": 294912,
    "yarn": _YARN | {"factor": 36},
    "moe": _EXPERTS | {"expert_hidden_dim": 4096, "first_k_dense_replace": 3},
}
LARGE_3 = LARGE_3_BF16 | {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"FP8_BLOCK": {"targets": ["Linear"], "weights": _BY_BLOCK}},
    }
}
LARGE_3_EAGLE = LARGE_3_BF16 | _FP8 | {"n_layers": 1, "vision_encoder": None}
LARGE_3_EAGLE["moe"] = LARGE_3["moe"] | {"first_k_dense_replace": 0}
SMALL_4 = (_BOTH | _FP8) | {
    "dim": 4096,
    "n_layers": 36,
    "head_dim": 128,
    "hidden_dim": 12288,
    "n_heads": 32,
    "n_kv_heads": 32,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "max_position_embeddings": 1048576,
    "yarn": _YARN | {"factor": 128},
    "moe": _EXPERTS | {"expert_hidden_dim": 2048, "first_k_dense_replace": 0},
}
SMALL_4_EAGLE = SMALL_4 | {"n_layers": 2, "moe": None, "vision_encoder": None}


def stored_tensors(params):
    """The shape and the type of each tensor. A model without a tower is taken for a drafter."""
    tensors = {}
    for module, shape in _modules(params):
        is_linear = len(shape) == 2 and not module.endswith(".gate")
        may_be_fp8 = is_linear and module.startswith(("layers", "eagle"))
        dtype = torch.float8_e4m3fn
        if may_be_fp8 and "quantization" in params:
            tensors[f"{module}.qscale_weight"] = (), torch.bfloat16
            tensors[f"{module}.qscale_act"] = (), torch.bfloat16
        elif may_be_fp8 and "quantization_config" in params and "_a" not in module:
            tensors[f"{module}.weight_scale"] = tuple(n // 128 for n in shape), torch.bfloat16
        else:
            dtype = torch.bfloat16
        tensors[f"{module}.weight"] = shape, dtype
    return tensors


def _modules(params):
    dim, vocab_size = params["dim"], params["vocab_size"]
    yield "norm", (dim,)
    for number in range(params["n_layers"]):
        yield from _under(f"layers.{number}", _layer(params, number))
    if not params["vision_encoder"]:
        yield "eagle_linear", (dim, 2 * dim)
        return
    yield from {
        "tok_embeddings": (vocab_size, dim),
        "output": (vocab_size, dim),
        "vision_encoder.patch_conv": (1024, 3, 14, 14),
        "vision_encoder.ln_pre": (1024,),
        "pre_mm_projector_norm": (1024,),
        "patch_merger.merging_layer": (1024, 4096),
        "vision_language_adapter.w_in": (dim, 1024),
        "vision_language_adapter.w_out": (dim, dim),
    }.items()
    layer = {f"attention.w{each}": (1024, 1024) for each in "qkvo"}
    layer |= _norms(1024) | _mlp("feed_forward", 1024, 4096)
    for number in range(24):
        yield from _under(f"vision_encoder.transformer.layers.{number}", layer)


def _layer(params, number):
    dim, heads, moe = params["dim"], params["n_heads"], params["moe"]
    q_rank, kv_rank = params["q_lora_rank"], params["kv_lora_rank"]
    layer = _norms(dim) | {
        "attention.wq_a": (q_rank, dim),
        "attention.q_a_norm": (q_rank,),
        "attention.wq_b": (heads * params["head_dim"], q_rank),
        "attention.wkv_a_with_mqa": (kv_rank + 64, dim),
        "attention.kv_a_norm": (kv_rank,),
        "attention.wkv_b": (heads * (params["qk_nope_head_dim"] + 128), kv_rank),
        "attention.wo": (dim, heads * 128),
    }
    if not moe or number < moe["first_k_dense_replace"]:
        return layer | _mlp("feed_forward", dim, params["hidden_dim"])
    for name in "shared_experts", *(f"experts.{each}" for each in range(128)):
        layer |= _mlp(name, dim, moe["expert_hidden_dim"])
    return layer | {"gate": (128, dim)}


def _norms(dim):
    return {"attention_norm": (dim,), "ffn_norm": (dim,)}


def _mlp(name, dim, size):
    return {f"{name}.w1": (size, dim), f"{name}.w2": (dim, size), f"{name}.w3": (size, dim)}


def _under(prefix, modules):
    return ((f"{prefix}.{name}", shape) for name, shape in modules.items())
