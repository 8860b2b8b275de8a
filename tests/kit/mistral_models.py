"""Tiny models in the shapes of Mistral's published ones, and their oracle."""

from copy import deepcopy

import torch
import torch.nn.functional as F
import transformers

from tests.kit.families import MINISTRAL3_ROTARY, TOWER
from tests.kit.mistral_format import save_as_mistral_does
from tests.kit.oracle import Oracle
from tests.kit.rig import message
from tests.kit.tekken import NUM_SPECIAL, reference_prompt, write_tekken
from tests.kit.tiny import VOCAB_SIZE, roughen, sizes

UNSCALED_YARN = MINISTRAL3_ROTARY | {"attention_factor": 1.0, "beta_fast": 4.0, "beta_slow": 0.5}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "head_dim": 20,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "rope_parameters": UNSCALED_YARN,
}
_PLAIN = {"sliding_window": None, "rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}
_WINDOWS = {
    "sliding_window": 6,
    "layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 2,
}
# The wrapper's type, the decoder's type and settings, and the tokenizer's version.
SHAPES = {
    "Nemo": (None, "mistral", _PLAIN, 3),
    "Ministral 8B": (None, "ministral", _WINDOWS, 3),
    "Devstral 2": (None, "ministral3", {"rope_parameters": MINISTRAL3_ROTARY}, 13),
    "Pixtral": ("llava", "mistral", _PLAIN, 3),
    "Small 3.2": ("mistral3", "mistral", _PLAIN, 11),
    "Ministral 3": ("mistral3", "ministral3", {"rope_parameters": UNSCALED_YARN}, 13),
    "Large 3": ("mistral3", "mistral4", LATENT, 13),
    "Small 4": ("mistral3", "mistral4", LATENT | {"first_k_dense_replace": 0}, 15),
}


class MistralOracle(Oracle):
    """Writes a model to `folder`. transformers runs it, on mistral-common's tokens and pixels."""

    def __init__(self, folder, shape, changes=None, **saving):
        wrapper, model_type, layers, version = SHAPES[shape]
        merge_size = 2 if wrapper == "mistral3" else 1
        text = sizes(**deepcopy(layers), bos_token_id=1, eos_token_id=2) | (changes or {})
        config = transformers.AutoConfig.for_model(model_type, **text)
        torch.manual_seed(0)
        if wrapper:
            config = _with_tower(wrapper, config, 8 // merge_size)
            model = transformers.AutoModelForImageTextToText.from_config(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
        self.model = roughen(model).eval()
        if not config.tie_word_embeddings:  # so that an answer is only text
            model.get_output_embeddings().weight.data[:NUM_SPECIAL] = 0
        self.folder = save_as_mistral_does(folder, config, model.state_dict(), **saving)
        self._tekken = write_tekken(folder, version, VOCAB_SIZE, 8 // merge_size, merge_size)

    def inputs(self, *parts):
        prompt = reference_prompt(self._tekken, [message(*parts)])
        token_ids = torch.tensor([prompt.tokens])
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        if images := [torch.from_numpy(image).float() for image in prompt.images]:
            padded = [
                F.pad(each, (0, 40 - each.shape[2], 0, 40 - each.shape[1])) for each in images
            ]
            inputs["pixel_values"] = torch.stack(padded)
            inputs["image_sizes"] = torch.tensor([each.shape[1:] for each in images])
        return transformers.BatchFeature(inputs)

    def text(self, parts, max_tokens):
        """Each token of the tiny vocabulary is one byte."""
        token_ids = self.greedy(parts, max_tokens)[0]
        return bytes(each - NUM_SPECIAL for each in token_ids).decode(errors="replace")


def _with_tower(wrapper, text_config, patch_size):
    tower = {"model_type": "pixtral", "num_hidden_layers": 2, "hidden_act": "silu"}
    return transformers.AutoConfig.for_model(
        wrapper,
        text_config=text_config,
        vision_config=TOWER | tower | {"patch_size": patch_size, "rope_theta": 30.0},
        image_token_index=10,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
