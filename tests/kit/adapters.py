"""Random adapters that peft writes, and peft's own answers with them."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.kit.oracle import Oracle
from tests.kit.rig import HOT, logprobs_of, output

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
# So that a request in a shared batch shows its own logits.
SCORED = {"logprobs": True, "top_logprobs": 20, "max_tokens": 6}
TINY_SCORED = SCORED | {"logit_bias": HOT["logit_bias"]}


class Adapted(Oracle):
    """Writes an adapter to `folder`. `target_modules` may also be a test of a linear's name."""

    def __init__(
        self, base, folder, seed=0, std=0.1, dtype=torch.float32, image_settings=None, **config
    ):
        super().__init__(base, **image_settings or {})
        self.folder = folder
        config = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | config
        if callable(is_target := config["target_modules"]):
            linears = (n for n, m in self.model.named_modules() if type(m) is torch.nn.Linear)
            config["target_modules"] = list(filter(is_target, linears))
        torch.manual_seed(seed)
        wrapped = peft.get_peft_model(self.model, peft.LoraConfig(**config)).eval()
        for name, parameter in wrapped.named_parameters():
            if "lora_B" in name or "lora_magnitude" in name:
                parameter.data += std * torch.randn_like(parameter)
            if "lora_" in name:
                parameter.data = parameter.data.to(dtype).float()
        wrapped.save_pretrained(folder)
        if dtype != torch.float32:
            edit_tensors(folder, lambda tensors: {n: t.to(dtype) for n, t in tensors.items()})


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def assert_scored_as(oracle, parts, request, tolerance=1e-4):
    answer = output(request)
    logits = oracle.forward(parts, answer[:-1])[0][-len(answer) :]
    token_ids, logprobs = logprobs_of(request).unbind(-1)
    expected = logits.log_softmax(-1).gather(1, token_ids.long())
    torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
