"""Writes checkpoints as the files that llama-server loads, in F16, Q8_0 or Q4_0."""

import json
from functools import cache
from itertools import starmap
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedConfig


def add_tensor(writer: gguf.GGUFWriter, name: str, tensor: torch.Tensor, kind: str) -> None:
    is_matrix = tensor.ndim == 2 and "position_embd" not in name and "conv1d" not in name
    stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
    writer.add_tensor(name, encode(tensor, stored), raw_dtype=stored)


@cache  # a tensor that several layers share is encoded once
def encode(tensor: torch.Tensor, stored: gguf.GGMLQuantizationType) -> np.ndarray:
    return gguf.quants.quantize(tensor.float().numpy(), stored)


def finish(writer: gguf.GGUFWriter, kind: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    encode.cache_clear()


def interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates adjacent pairs; transformers rotates the two halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def add_delta_nets(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    # With more value heads than key heads, llama.cpp would want them in another order.
    assert config.linear_num_value_heads == config.linear_num_key_heads
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def convert_qwen3_5(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """llama.cpp stores the numbers that it multiplies by."""
    if name.endswith("A_log"):
        return name, -tensor.float().exp()
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return name, tensor.float() + 1
    return name.replace("dt_bias", "dt_proj.bias"), tensor[:, 0] if "conv1d" in name else tensor


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocab_size: int) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text())
    tokens = {i: (text, gguf.TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    tokens |= {t["id"]: (t["content"], gguf.TokenType.CONTROL) for t in spec["added_tokens"]}
    rows = [tokens.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(vocab_size)]
    merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(
        json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    )
    writer.add_chat_template(
        json.loads((folder / "chat_template.json").read_text())["chat_template"]
    )


def write_text(
    config: PreTrainedConfig,
    tokenizer: Path,
    weights: dict[str, torch.Tensor],
    out: Path,
    kind: str,
) -> None:
    """For Llama, Qwen3 and Qwen3.5. In a Q4_0 file, the embeddings are Q8_0."""
    is_qwen3_5 = config.model_type == "qwen3_5_text"
    architecture = "qwen35" if is_qwen3_5 else config.model_type
    writer = gguf.GGUFWriter(out, architecture)
    if is_qwen3_5:
        add_delta_nets(writer, config)
        weights = dict(starmap(convert_qwen3_5, weights.items()))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    rotated_share = config.rope_parameters.get("partial_rotary_factor", 1)
    writer.add_rope_dimension_count(int(config.head_dim * rotated_share))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    for name, tensor in weights.items():
        if "vision_model" in name or "connector" in name:
            continue
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = interleave_rotary(tensor, len(tensor) // config.head_dim)
        own_kind = "Q8_0" if kind == "Q4_0" and "embed" in name else kind
        add_tensor(
            writer,
            names.get_name(name.replace("text_model.", ""), (".weight", ".bias")),
            tensor,
            own_kind,
        )
    finish(writer, kind)


def write_vision(
    folder: Path, weights: dict[str, torch.Tensor], out: Path, edge: int, kind: str
) -> None:
    config = AutoConfig.from_pretrained(folder)
    vision = config.vision_config
    writer = gguf.GGUFWriter(out, "clip")
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_preproc_image_size(edge)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)
    for name, tensor in weights.items():
        if "vision_model" in name or "connector" in name:
            add_tensor(writer, names.get_name(name, (".weight", ".bias")), tensor, kind)
    finish(writer, kind)


def convert(model: str, folder: Path, longest_edge: int, kind: str) -> tuple[Path, Path]:
    """A SmolVLM's two files: the text model's, and the vision tower's."""
    source = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    weights = load_file(source / "model.safetensors")
    text, vision = folder / f"text-{kind}.gguf", folder / f"vision-{kind}.gguf"
    write_text(AutoConfig.from_pretrained(source).text_config, source, weights, text, kind)
    write_vision(source, weights, vision, longest_edge, kind)
    return text, vision
