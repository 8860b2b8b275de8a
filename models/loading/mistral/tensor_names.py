"""Gives the tensors of consolidated.safetensors the names that transformers saves them under."""

import re

WEIGHTS_FILE = "consolidated.safetensors"

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "layers": "model.layers",
    "norm": "model.norm",
    "output": "lm_head",
    "eagle_linear": "fc",
    "vision_encoder": "vision_tower",
    "pre_mm_projector_norm": "multi_modal_projector.norm",
    "patch_merger": "multi_modal_projector.patch_merger",
    "vision_language_adapter": "multi_modal_projector",
}
_PARTS = {
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "w_in": "linear_1",
    "w_out": "linear_2",
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
}
# The vision tower's layers keep Mistral's names for these.
_DECODER_PARTS = _PARTS | {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "wq_a": "q_a_proj",
    "q_a_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "kv_a_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "gate": "mlp.gate",
    "experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
}


def _rename(match: re.Match[str]) -> str:
    module, *parts = match[0].split(".")
    names = _DECODER_PARTS if module == "layers" else _PARTS
    return ".".join([_MODULES.get(module, module), *(names.get(part, part) for part in parts)])


# A pattern for each word would take seconds over the tens of thousands of experts' tensors.
RENAMES = ((r".+", _rename),)
