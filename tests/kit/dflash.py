"""Tiny DFlash checkpoints, and DFlash's arithmetic on transformers' own layers, with no cache."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.kit.tiny import WIDTH, sizes

BLOCK_SIZE, MASK = 5, 303


def dflash_modules(config, num_aux_layers):
    """The modules that a checkpoint holds. It borrows the embeddings and the head."""
    model, size = transformers.Qwen3Model(config).eval(), config.hidden_size
    model.fc = torch.nn.Linear(num_aux_layers * size, size, bias=False)
    model.hidden_norm = torch.nn.RMSNorm(size, config.rms_norm_eps)
    del model.embed_tokens
    return model


class PlainDFlash:
    """With a `window`, every layer slides and is causal."""

    def __init__(self, window=None, aux_layer_ids=(1, 4, 7), num_layers=2):
        torch.manual_seed(3)
        self._aux_layer_ids = aux_layer_ids
        windows = {"sliding_window": window, "use_sliding_window": True, "max_window_layers": 0}
        self.config = transformers.Qwen3Config(**sizes(num_hidden_layers=num_layers), **windows)
        self.model = dflash_modules(self.config, len(self._aux_layer_ids))
        for parameter in self.model.parameters():
            parameter.data = 0.15 * torch.randn(parameter.shape) + (parameter.ndim == 1)

    def write_zlab(self, folder, tensors=None, nested=None, **keys):
        named = {"mask_token_id": MASK, "target_layer_ids": [at - 1 for at in self._aux_layer_ids]}
        own = {
            "architectures": ["DFlashDraftModel"],
            "block_size": BLOCK_SIZE,
            "dflash_config": named | (nested or {}),
        }
        return self._write(folder, self.config.to_dict() | own | keys, tensors)

    def write_speculators(self, folder, verifier=None, **keys):
        config = {
            "speculators_model_type": "dflash",
            "speculators_config": {"verifier": {"name_or_path": verifier and str(verifier)}},
            "transformer_layer_config": self.config.to_dict(),
            "draft_vocab_size": self.config.vocab_size,
            "aux_hidden_state_layer_ids": self._aux_layer_ids,
            "block_size": BLOCK_SIZE,
            "mask_token_id": MASK,
        }
        return self._write(folder, config | keys)

    def _write(self, folder, config, tensors=None):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.model.state_dict() | (tensors or {}), folder / "model.safetensors")
        return folder

    @torch.no_grad()
    def draft(self, oracle, hidden_states, token_ids, scales_embeddings=True):
        """Logits for a block of drafts after `token_ids`, with Z Lab's windows."""
        model, table = self.model, oracle.model.get_input_embeddings()
        taps = torch.cat(
            [hidden_states[at][: len(token_ids) - 1] for at in self._aux_layer_ids], -1
        )
        context = model.hidden_norm(model.fc(taps))
        hidden = table.weight[[token_ids[-1]] + [MASK] * (BLOCK_SIZE - 1)]
        hidden *= getattr(table, "embed_scale", 1) if scales_embeddings else 1
        positions = torch.arange(len(context) + BLOCK_SIZE)
        mask, distances = (
            torch.zeros(len(positions), len(positions)),
            positions[:, None] - positions,
        )
        if window := self.config.sliding_window:
            mask[(distances < 0) | (distances >= window)] = -torch.inf
        rope = model.rotary_emb(hidden, positions[None])
        for layer in model.layers:
            fed = torch.cat([context, layer.input_layernorm(hidden)]).view(1, -1, WIDTH)
            hidden = hidden + layer.self_attn(fed, rope, mask)[0][0, -BLOCK_SIZE:]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return oracle.model.get_output_embeddings()(model.norm(hidden[1:]))
