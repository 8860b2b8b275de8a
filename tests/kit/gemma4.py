"""Tiny Gemma 4 checkpoints."""

import torch
import transformers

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
)

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = 6
COMMON = {
    "sliding_window": WINDOW,
    "max_position_embeddings": 1024,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 7,
    "tie_word_embeddings": False,
}
# As E2B: the last two layers read the KV of layers 5 and 6.
SMALL = {
    "num_hidden_layers": 9,
    "layer_types": [SLIDING, FULL] * 3 + [SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
# As 31B.
LARGE = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
EVERY_PART = LARGE | SMALL | EXPERTS
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 280,
    "use_clipped_linears": True,
    "standardize": True,
}
_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2}
_MARKS = {f"{name}_token": f"<{name[:3]}>" for name in ("image", "boi", "eoi", "boa", "eoa")}


def write_gemma4(folder, is_tied=False, **text):
    """An image has up to 70 tokens, which is the least that the processor allows."""
    config = transformers.Gemma4Config(
        text_config=sizes(**COMMON | text),
        vision_config=_TOWER | _PATCHES,
        image_token_id=IMAGE,
        tie_word_embeddings=is_tied,
    )
    _save(transformers.Gemma4ForConditionalGeneration, config, folder)
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer([*SPECIAL_TOKENS[:2], *_MARKS.values()]).backend_tokenizer,
        bos_token=SPECIAL_TOKENS[0],
        eos_token=SPECIAL_TOKENS[1],
        pad_token=SPECIAL_TOKENS[1],
        extra_special_tokens=_MARKS,
    )
    transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70, **_PATCHES),
        words,
        transformers.Gemma4VideoProcessor(),
        TEMPLATE.replace("<image>", _MARKS["image_token"]),
    ).save_pretrained(folder)
    return folder


def write_gemma4_text(folder, **changes):
    config = transformers.Gemma4TextConfig(**sizes(**COMMON | SMALL | changes))
    _save(transformers.Gemma4ForCausalLM, config, folder)
    words = tokenizer()
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)
    return folder


def _save(model_class, config, folder):
    torch.manual_seed(1)
    model = roughen_gemma4(model_class(config))
    # transformers would take a placeholder in an answer for one more image embedding.
    model.get_output_embeddings().weight.data[IMAGE] = 0
    model.generation_config.eos_token_id = EOS
    model.save_pretrained(folder)


def roughen_gemma4(model):
    for name, tensor in roughen(model).state_dict().items():
        if name.endswith("embed_tokens.weight"):  # the model scales them up itself
            tensor *= 2 / WIDTH**0.5
        elif name.endswith("q_norm.weight"):  # unscaled scores would leave one key all the weight
            tensor /= 3
        elif name.endswith("router.proj.weight"):  # else rounding would change its choices
            tensor *= 20
        elif name.endswith(("layer_scalar", "std_scale")):
            tensor.uniform_(0.8, 1.2)
        elif name.endswith(("_min", "_max")):
            tensor.fill_(1.5 if name.endswith("_max") else -1.5)
    return model
