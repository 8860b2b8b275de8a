"""The configurations of published models at their real sizes, as their config.json spells them."""

QWEN2_5_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "sliding_window": 131072,
    "use_sliding_window": False,
}
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
}
QWEN3_8B_EAGLE3 = QWEN3_8B | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}
QWEN3_8B_DFLASH_LAYERS = QWEN3_8B | {"num_hidden_layers": 5}
QWEN3_8B_ZLAB_DFLASH = QWEN3_8B_DFLASH_LAYERS | {
    "architectures": ["DFlashDraftModel"],
    "block_size": 16,
    "num_target_layers": 36,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
}
QWEN3_8B_SPECULATORS_DFLASH = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": QWEN3_8B_DFLASH_LAYERS,
    "aux_hidden_state_layer_ids": [2, 10, 18, 26, 34],
    "block_size": 8,
    "draft_vocab_size": 32000,
    "mask_token_id": 151669,
}
QWEN2_5_VL_7B = QWEN2_5_7B | {
    "model_type": "qwen2_5_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
QWEN3_VL_8B = {
    "model_type": "qwen3_vl",
    "text_config": QWEN3_8B
    | {
        "model_type": "qwen3_vl_text",
        "rope_theta": 5e6,
        "rope_scaling": {
            "rope_type": "default",
            "mrope_interleaved": True,
            "mrope_section": [24, 20, 20],
        },
    },
    "vision_config": {
        "model_type": "qwen3_vl",
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": 4096,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}
# It does not mention tie_word_embeddings, which is then true; yet it has a head of its own.
MISTRAL_SMALL_3_1 = {
    "model_type": "mistral3",
    "spatial_merge_size": 2,
    "text_config": {
        "model_type": "mistral",
        "vocab_size": 131072,
        "hidden_size": 5120,
        "intermediate_size": 32768,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1e9,
        "sliding_window": None,
    },
    "vision_config": {
        "model_type": "pixtral",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "head_dim": 64,
        "image_size": 1540,
        "patch_size": 14,
    },
}
LLAMA_4_SCOUT = {
    "model_type": "llama4",
    "text_config": {
        "model_type": "llama4_text",
        "vocab_size": 202048,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "no_rope_layers": [],
        "max_position_embeddings": 262144,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 16.0,
            "high_freq_factor": 1.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "vision_config": {
        "hidden_size": 1408,
        "intermediate_size": 5632,
        "num_hidden_layers": 34,
        "image_size": 336,
        "vision_output_dim": 4096,
        "rope_theta": 10000,
    },
}
INKLING = {
    "model_type": "inkling_mm_model",
    "eos_token_id": 200006,
    "text_config": {
        "model_max_length": 1048576,
        "vocab_size": 201024,
        "unpadded_vocab_size": 200058,
        "hidden_size": 6144,
        "num_hidden_layers": 66,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "swa_num_attention_heads": 64,
        "swa_num_key_value_heads": 16,
        "local_layer_ids": [number for number in range(66) if number % 6 != 5],
        "log_scaling_n_floor": 128000,
        "sconv_kernel_size": 4,
        "dense_mlp_idx": 2,
        "dense_intermediate_size": 24576,
        "intermediate_size": 3072,
        "use_sconv": True,
        "final_logit_softcapping": None,
    },
    "vision_config": {"vision_encoder_type": "hmlp", "decoder_dmodel": 6144, "n_layers": 4},
    "audio_config": {"decoder_dmodel": 6144, "n_mel_bins": 80, "mel_vocab_size": 16},
    "mtp_config": {
        "num_nextn_predict_layers": 8,
        "chain_hidden_post_norm": False,
        "local_layer_ids": [0, 2, 4, 5, 6, 7],
    },
}
INKLING_SMALL = INKLING | {
    "text_config": INKLING["text_config"]
    | {
        "hidden_size": 4096,
        "num_hidden_layers": 42,
        "num_attention_heads": 32,
        "swa_num_attention_heads": 32,
        "swa_num_key_value_heads": 8,
        "local_layer_ids": [number for number in range(42) if number % 6 != 5],
        "dense_intermediate_size": 16384,
        "intermediate_size": 2048,
    }
}


def _qwen3_5(model_type, tower, **text):
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    shared = {
        "model_type": f"{model_type}_text",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "max_position_embeddings": 262144,
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    tower |= {"model_type": model_type, "deepstack_visual_indexes": []}
    return {
        "model_type": model_type,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": shared | text,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }


QWEN3_5_0_8B = _qwen3_5(
    "qwen3_5",
    {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
QWEN3_5_27B = _qwen3_5(
    "qwen3_5",
    {},
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
)
QWEN3_5_35B_A3B = _qwen3_5(
    "qwen3_5_moe",
    {},
    hidden_size=2048,
    num_hidden_layers=40,
    num_attention_heads=16,
    num_key_value_heads=2,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)


def _gemma4(num_layers, period, vision, **text):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    layers = {"num_hidden_layers": num_layers, "layer_types": kinds * (num_layers // period)}
    text |= layers | {"global_head_dim": 512, "final_logit_softcapping": 30.0}
    audio = {} if text["hidden_size_per_layer_input"] else None
    return {
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": vision,
        "audio_config": audio,
    }


_SMALL_TOWER = {"use_clipped_linears": True}
_LARGE_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
_LARGE_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}
GEMMA4_E2B = _gemma4(
    35,
    5,
    _SMALL_TOWER,
    hidden_size=1536,
    intermediate_size=6144,
    num_key_value_heads=1,
    hidden_size_per_layer_input=256,
    num_kv_shared_layers=20,
    use_double_wide_mlp=True,
)
GEMMA4_E4B = _gemma4(
    42,
    6,
    _SMALL_TOWER,
    hidden_size=2560,
    intermediate_size=10240,
    num_key_value_heads=2,
    hidden_size_per_layer_input=256,
    num_kv_shared_layers=18,
)
GEMMA4_31B = _gemma4(
    60,
    6,
    _LARGE_TOWER,
    hidden_size=5376,
    intermediate_size=21504,
    num_attention_heads=32,
    num_key_value_heads=16,
    num_global_key_value_heads=4,
    **_LARGE_GEMMA4,
)
GEMMA4_26B_A4B = _gemma4(
    30,
    6,
    _LARGE_TOWER,
    hidden_size=2816,
    intermediate_size=2112,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=2,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
    **_LARGE_GEMMA4,
)
GEMMA4_E2B_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 1536,
    "use_ordered_embeddings": True,
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size": 256,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    },
}
