"""A tiny checkpoint of every family, with each of its peculiarities small enough to be reached."""

from functools import partial

import torch
import transformers

from tests.kit.gemma4 import EVERY_PART, write_gemma4, write_gemma4_text
from tests.kit.mtp import PlainMtp, PlainMtpHead
from tests.kit.oracle import oracle_for
from tests.kit.tiny import (
    EOS,
    IMAGE,
    SPECIAL_TOKENS,
    TEMPLATE,
    VOCAB_SIZE,
    WIDTH,
    roughen,
    sizes,
    tokenizer,
    write_idefics3,
    write_text_model,
)

LLAMA3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MINISTRAL3_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.3,
}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
LLAMA4 = {
    "intermediate_size": 20,
    "intermediate_size_mlp": 48,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 7,
    "floor_scale": 5,
    "attn_scale": 0.3,
    "rope_parameters": LLAMA3_ROTARY,
}
MISTRAL4 = {
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "head_dim": 14,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "rope_parameters": MINISTRAL3_ROTARY | {"attention_factor": 1.0},
}
INKLING = {
    "unpadded_vocab_size": VOCAB_SIZE - 4,
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 3,
    "swa_head_dim": 10,
    "local_layer_ids": [0, 1, 2, 4, 5, 6],
    "sliding_window_size": 6,
    "d_rel": 5,
    "rel_extent": 9,
    "log_scaling_n_floor": 5,
    "log_scaling_alpha": 0.5,
    "mlp_layer_types": ["dense"] * 2 + ["sparse"] * 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "route_scale": 2.0,
    "logits_mup_width_multiplier": 1.5,
}
QWEN3_5 = {
    "head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.4,
        "mrope_section": [2, 1, 1],
    },
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 24}
# YaRN scales only the part of a head that rotates.
PARTIAL_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
NUM_MTP_MODULES = 5
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "num_attention_heads": 2}


def _write(folder, config, processor, **saving):
    torch.manual_seed(0)
    model = roughen(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = EOS
    # transformers would take a placeholder in an answer for one more image embedding.
    model.get_output_embeddings().weight.data[IMAGE] = 0
    model.save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return folder


def _words(*special_tokens):
    """The first of the tokens is the one that takes embeddings."""
    return tokenizer([*SPECIAL_TOKENS[:2], *special_tokens])


def write_smolvlm(folder):
    config = transformers.SmolVLMConfig(
        text_config=sizes(model_type="llama"),
        vision_config=TOWER | {"num_hidden_layers": 1, "image_size": 16},
        image_token_id=IMAGE,
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    images = transformers.SmolVLMImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    videos = transformers.SmolVLMVideoProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}, fps=1, num_frames=64
    )
    processor = transformers.SmolVLMProcessor(images, tokenizer(), videos, 4, TEMPLATE)
    return _write(folder, config, processor)


def write_pixtral(folder, model_type="mistral3", text=None, **saving):
    merge = 2 if model_type == "mistral3" else 1
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=sizes(model_type="mistral", sliding_window=None) | (text or {}),
        vision_config=TOWER
        | {
            "model_type": "pixtral",
            "num_hidden_layers": 2,
            "patch_size": 8 // merge,
            "head_dim": 8,
        },
        image_token_index=IMAGE,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        tie_word_embeddings=False,
    )
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 40}),
        _words("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        patch_size=8 // merge,
        spatial_merge_size=merge,
        chat_template=TEMPLATE.replace("<image>", "[IMG]"),
    )
    return _write(folder, config, processor, **saving)


def write_qwen_vl(folder, model_type, text=None, tied=False, **saving):
    if model_type == "qwen2_5_vl":
        kinds = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
        video_pixels = 1024  # of a frame
        tower, sections = {"window_size": 16, "fullatt_block_indexes": [1]}, [1, 2, 1]
        text = {"head_dim": 8, "intermediate_size": 96} | (
            text or {}
        )  # its heads must make up its width
    else:
        kinds = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
        video_pixels = 6144  # of all the frames
        tower, sections = (
            {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2]},
            [3, 2, 1],
        )
    rotary = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=sizes(rope_parameters=rotary) | (text or {}),
        vision_config=TOWER | tower | {"depth": 3, "out_hidden_size": WIDTH},
        image_token_id=IMAGE,
        video_token_id=IMAGE + 1,
        tie_word_embeddings=tied,
    )
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    processor = kinds[0](
        transformers.Qwen2VLImageProcessor(
            patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}
        ),
        _words("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
        kinds[1](patch_size=4, size={"shortest_edge": 64, "longest_edge": video_pixels}),
        chat_template=TEMPLATE.replace("<image>", image),
    )
    return _write(folder, config, processor, **saving)


def write_qwen3_5(folder, model_type="qwen3_5", text=QWEN3_5, **options):
    if model_type.endswith("_text"):
        write_text_model(folder, model_type, **text, **options)
    else:
        write_qwen_vl(folder, model_type, text, **options)
    PlainMtpHead(oracle_for(folder)).write(folder)
    return folder


def write_llama4(folder):
    adapter = {"projector_input_dim": 20, "projector_output_dim": 20, "vision_output_dim": 20}
    config = transformers.Llama4Config(
        text_config=sizes(**LLAMA4),
        vision_config=TOWER
        | adapter
        | {"intermediate_size": 64, "num_hidden_layers": 1, "image_size": 16},
        image_token_index=IMAGE,
    )
    marks = ["image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
    processor = transformers.Llama4Processor(
        transformers.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=2),
        _words("<|patch|>", *(f"<|{mark}|>" for mark in marks)),
        patch_size=4,
        chat_template=TEMPLATE.replace("<image>", "<|image|>"),
    )
    return _write(folder, config, processor)


def write_inkling(folder, **changes):
    config = transformers.InklingConfig(
        text_config=sizes(**INKLING | changes),
        vision_config={"patch_size": 8, "n_layers": 2},
        audio_config={"n_mel_bins": 2, "mel_vocab_size": 2},
        mtp_config={"num_nextn_predict_layers": NUM_MTP_MODULES, "local_layer_ids": [0, 2, 4]},
        image_token_id=IMAGE,
        audio_token_id=IMAGE + 1,
    )
    marks = "unused_200054", "unused_200053", "content_image", "content_audio_input"
    processor = transformers.InklingProcessor(
        transformers.InklingFeatureExtractor(),
        transformers.InklingImageProcessor(size={"height": 8, "width": 8}),
        _words(*(f"<|{mark}|>" for mark in marks)),
        TEMPLATE.replace("<image>", "<|content_image|><|unused_200054|>"),
    )
    _write(folder, config, processor)
    PlainMtp(transformers.InklingForConditionalGeneration.from_pretrained(folder)).write(folder)
    return folder


def _text(model_type, **changes):
    return partial(write_text_model, model_type=model_type, **changes)


TEXT = {
    "gemma4_text": write_gemma4_text,
    "inkling_text": _text("inkling_text", **INKLING),
    "llama": _text("llama", rope_parameters=LLAMA3_ROTARY, max_shard_size="50KB"),
    "llama4_text": _text("llama4_text", **LLAMA4, num_experts_per_tok=2, use_qk_norm=False),
    "ministral": _text(
        "ministral", sliding_window=6, layer_types=["full_attention", "sliding_attention"] * 4
    ),
    "ministral3": _text("ministral3", rope_parameters=MINISTRAL3_ROTARY),
    "mistral": _text("mistral", sliding_window=6, dtype=torch.float16),
    "mistral4": _text("mistral4", **MISTRAL4),
    "qwen2": _text("qwen2", **LATE_WINDOW, dtype=torch.bfloat16),
    "qwen3": _text("qwen3", **LATE_WINDOW),
    "qwen3_5_moe_text": partial(write_qwen3_5, model_type="qwen3_5_moe_text", text=QWEN3_5_MOE),
    "qwen3_5_text": partial(
        write_qwen3_5,
        model_type="qwen3_5_text",
        text=QWEN3_5
        | {"attention_bias": True, "rope_parameters": QWEN3_5["rope_parameters"] | PARTIAL_YARN},
    ),
    "qwen3_moe": _text("qwen3_moe", **EXPERTS, norm_topk_prob=True, mlp_only_layers=[2]),
}
VISION = {
    "gemma4": partial(write_gemma4, **EVERY_PART),
    "idefics3": write_idefics3,
    "inkling_mm_model": write_inkling,
    "llama4": write_llama4,
    "llava": partial(write_pixtral, model_type="llava"),
    "mistral3": partial(write_pixtral, max_shard_size="50KB"),
    "mistral3_latent": partial(
        write_pixtral, text=MISTRAL4 | {"model_type": "mistral4", "n_shared_experts": 1}
    ),
    "qwen2_5_vl": partial(write_qwen_vl, model_type="qwen2_5_vl"),
    "qwen3_5": write_qwen3_5,
    "qwen3_5_moe": partial(write_qwen3_5, model_type="qwen3_5_moe", text=QWEN3_5_MOE),
    "qwen3_vl": partial(write_qwen_vl, model_type="qwen3_vl"),
    "qwen3_vl_moe": partial(write_qwen_vl, model_type="qwen3_vl_moe", text=EXPERTS),
    "smolvlm": write_smolvlm,
}
WRITERS = TEXT | VISION
# A test's case with one of these as its `family` is slow. Each is made of parts that others have.
SLOW_FAMILIES = (
    "gemma4_text",
    "mistral3_latent",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_vl_moe",
)
