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


def write_assistant(folder, target, has_clusters=True, **changes):
    """A random assistant for the target's folder, with other query heads and another width."""
    text = transformers.AutoConfig.from_pretrained(target).get_text_config()
    layers = {
        "hidden_size": 24,
        "num_attention_heads": 6,
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "attention_k_eq_v": text.attention_k_eq_v,
        "num_global_key_value_heads": 1,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=sizes(model_type="gemma4_text", **COMMON | layers | changes),
        backbone_hidden_size=WIDTH,
        use_ordered_embeddings=has_clusters,
        num_centroids=8,
        centroid_intermediate_top_k=3,
    )
    torch.manual_seed(2)
    model = roughen_gemma4(transformers.Gemma4AssistantForCausalLM(config))
    if has_clusters:
        model.masked_embedding.token_ordering.copy_(torch.randperm(config.text_config.vocab_size))
    model.save_pretrained(folder)
    return folder


class PlainAssistant:
    """transformers' assistant, on the KV that transformers' target gives for the whole text."""

    def __init__(self, folder, oracle):
        self.model = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder)
        self.oracle = oracle

    @torch.no_grad()
    def draft(self, parts, answer, count):
        """Logits for `count` drafts after the prompt and the answer so far."""
        decoder, outputs = self.oracle.decoder, []
        with (
            decoder.register_forward_pre_hook(_ask_for_kv, with_kwargs=True),
            decoder.register_forward_hook(lambda *given: outputs.append(given[-1])),
        ):
            self.oracle.forward(parts, answer[:-1])
        state, kv = outputs[0].last_hidden_state, dict(outputs[0].shared_kv_states)
        kv[SLIDING] = tuple(each[:, :, -WINDOW:] for each in kv[SLIDING])  # as its cache keeps them
        position, state = torch.tensor([[state.shape[1]]]), state[:, -1:]
        token, steps = torch.tensor([answer[-1:]]), []
        for _ in range(count):
            joined = torch.cat([decoder.embed_tokens(token), state], -1)
            output = self.model(inputs_embeds=joined, position_ids=position, shared_kv_states=kv)
            state, token, logits = (
                output.last_hidden_state,
                output.logits.argmax(-1),
                output.logits[0],
            )
            if (
                self.model.masked_embedding
            ):  # it gives other clusters one less than the lowest logit
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            steps.append(logits)
        return torch.cat(steps)


def _ask_for_kv(module, arguments, options):
    return arguments, options | {"return_shared_kv_states": True}
