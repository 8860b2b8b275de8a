"""Writes a SmolVLM checkpoint as the two files that llama-server loads, with weights in F16."""

import json
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig


def add_tensor(writer: gguf.GGUFWriter, name: str, tensor: torch.Tensor) -> None:
    half = tensor.ndim == 2 and "position_embd" not in name
    writer.add_tensor(name, (tensor.half() if half else tensor.float()).numpy())


def finish(writer: gguf.GGUFWriter) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates adjacent pairs; transformers rotates the two halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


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


def write_text(folder: Path, weights: dict[str, torch.Tensor], out: Path) -> None:
    config = AutoConfig.from_pretrained(folder).text_config
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_tokenizer(writer, folder, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in weights.items():
        if "vision_model" in name or "connector" in name:
            continue
        if name.endswith("q_proj.weight"):
            tensor = interleave_rotary(tensor, config.num_attention_heads)
        if name.endswith("k_proj.weight"):
            tensor = interleave_rotary(tensor, config.num_key_value_heads)
        add_tensor(writer, names.get_name(name.replace("text_model.", ""), (".weight",)), tensor)
    finish(writer)


def write_vision(folder: Path, weights: dict[str, torch.Tensor], out: Path, edge: int) -> None:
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
            add_tensor(writer, names.get_name(name, (".weight", ".bias")), tensor)
    finish(writer)


def convert(model: str, folder: Path, longest_edge: int) -> tuple[Path, Path]:
    """The text model's file, and the vision tower's."""
    source = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    weights, text, vision = (
        load_file(source / "model.safetensors"),
        folder / "text.gguf",
        folder / "vision.gguf",
    )
    write_text(source, weights, text)
    write_vision(source, weights, vision, longest_edge)
    return text, vision
