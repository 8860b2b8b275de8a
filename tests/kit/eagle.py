"""Tiny checkpoints of the first EAGLE, and its arithmetic on transformers' own decoder layers."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.kit.families import LLAMA4, MINISTRAL3_ROTARY, MISTRAL4
from tests.kit.tiny import WIDTH, causal_lm_class, sizes

LAYERS = {
    "llama": {},
    "qwen2": {},
    "mistral": {"sliding_window": 6},
    "ministral3": {"rope_parameters": MINISTRAL3_ROTARY},
    "mistral4": MISTRAL4,
    "llama4_text": LLAMA4 | {"moe_layers": [], "no_rope_layers": [1, 0]},
}
MISTRAL_NAMES = {
    "fc": "eagle_linear",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
} | {f"{part}_proj": f"w{part}" for part in "qkvo"}


class PlainEagle:
    def __init__(self, model_type, **changes):
        torch.manual_seed(2)
        layers = sizes(num_hidden_layers=2, **LAYERS[model_type] | changes)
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

    def write_as_mistral_does(self, folder):
        tensors, config, rotary = {}, self.config, self.config.rope_parameters
        for name, tensor in self.tensors.items():
            if "q_proj" in name or "k_proj" in name:  # from halves to adjacent pairs
                tensor = tensor.view(-1, 2, config.head_dim // 2, WIDTH).transpose(1, 2)
                tensor = tensor.reshape(-1, WIDTH)
            tensors[".".join(MISTRAL_NAMES.get(part, part) for part in name.split("."))] = tensor
        params = {
            "dim": WIDTH,
            "n_layers": config.num_hidden_layers,
            "head_dim": config.head_dim,
            "hidden_dim": config.intermediate_size,
            "n_heads": config.num_attention_heads,
            "n_kv_heads": config.num_key_value_heads,
            "rope_theta": rotary["rope_theta"],
            "norm_eps": config.rms_norm_eps,
            "vocab_size": config.vocab_size,
            "sliding_window": config.sliding_window,
        }
        if rotary["rope_type"] == "yarn":
            trained = {
                "original_max_position_embeddings": rotary["original_max_position_embeddings"]
            }
            params["yarn"] = trained | {"factor": rotary["factor"], "beta": 32, "alpha": 1}
            params["llama_4_scaling"] = trained | {"beta": rotary["llama_4_scaling_beta"]}
        (folder / "params.json").write_text(json.dumps(params))
        save_file(tensors, folder / "consolidated.safetensors")
        return folder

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
