"""Tiny checkpoints of the first EAGLE, and its arithmetic on transformers' own decoder layers."""

from copy import deepcopy

import torch
import transformers
from safetensors.torch import save_file

from tests.kit.families import LLAMA4, MINISTRAL3_ROTARY, MISTRAL4
from tests.kit.mistral_format import save_as_mistral_does
from tests.kit.tiny import WIDTH, causal_lm_class, sizes

LAYERS = {
    "llama": {},
    "qwen2": {},
    "mistral": {"sliding_window": 6},
    "ministral3": {"rope_parameters": MINISTRAL3_ROTARY},
    "mistral4": MISTRAL4,
    "llama4_text": LLAMA4 | {"moe_layers": [], "no_rope_layers": [1, 0]},
}


class PlainEagle:
    def __init__(self, model_type, **changes):
        torch.manual_seed(2)
        layers = sizes(num_hidden_layers=2) | deepcopy(LAYERS[model_type] | changes)
        self.config = transformers.AutoConfig.for_model(model_type, **layers)
        self.decoder = causal_lm_class(self.config)._from_config(self.config).model.eval()
        is_original = model_type in ("llama", "qwen2")
        self.decoder.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=is_original)
        if is_original:
            self.decoder.layers[0].input_layernorm = self.decoder.norm = torch.nn.Identity()
        for parameter in self.decoder.parameters():
            parameter.data = 0.15 * torch.randn(parameter.shape) + (parameter.ndim == 1)
        self.tensors = self.decoder.state_dict()
        del self.tensors["embed_tokens.weight"]

    def write(self, folder, prefix=""):
        self.config.save_pretrained(folder)
        save_file({prefix + n: t for n, t in self.tensors.items()}, folder / "model.safetensors")
        return folder

    def write_as_mistral_does(self, folder, quantization=None):
        return save_as_mistral_does(folder, self.config, self.tensors, quantization)

    @torch.no_grad()
    def draft(self, oracle, parts, answer, count, sees_images):
        """Logits for `count` drafts after the prompt and the answer so far."""
        _, aux_layer_ids = oracle.forward(parts, answer)
        table, head = oracle.model.get_input_embeddings(), oracle.model.get_output_embeddings()
        token_ids = torch.tensor(oracle.inputs(*parts).input_ids[0].tolist() + list(answer))
        embeddings = (aux_layer_ids[0] if sees_images else table(token_ids))[1:]
        features, steps = oracle.decoder.norm(aux_layer_ids[-1])[:-1], []
        for _ in range(count):
            fed = self.decoder.fc(torch.cat([embeddings, features], -1))
            state = self.decoder(inputs_embeds=fed[None]).last_hidden_state[0, -1:]
            steps.append(head(state))
            features = torch.cat([features, state])
            embeddings = torch.cat([embeddings, table(steps[-1].argmax(-1))])
        return torch.cat(steps)
