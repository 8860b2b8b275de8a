"""Has the `speculators` package write tiny Eagle-3 checkpoints, and records its draft logits.

It pins other releases of torch and transformers than Eyrie, so give it its own environment:

    python3 -m venv /tmp/speculators && /tmp/speculators/bin/pip install speculators==0.9.0
    /tmp/speculators/bin/python tests/golden/write_speculators.py
"""

import os
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

OUT = Path(__file__).parent / "speculators"
VOCAB_SIZE, NUM_PROMPT_TOKENS, NUM_STEPS, NUM_DRAFTS = 40, 12, 3, 4
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 6,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention"]}
MIXED = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
CASES = {
    "defaults": {},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm": {"fc_norm": True},
    "norm_output": {"norm_output": True},
    "four_taps": {"eagle_aux_hidden_state_layer_ids": [0, 1, 6, 7], "fc_norm": True},
    "whole_vocabulary": {"draft_vocab_size": VOCAB_SIZE},
    "borrowed": {"without": ["embed_tokens.weight", "lm_head.weight"]},
    "biases": {"layer": {"attention_bias": True, "mlp_bias": True}},
    "llama3_rotary": {"layer": {"rope_parameters": LLAMA3}},
    "sliding_window": {"layer": WINDOW},
    "qwen3": {"layer": {"model_type": "qwen3"}},
    "two_qwen3_layers": {
        "layer": {"model_type": "qwen3", "use_sliding_window": True} | WINDOW | MIXED,
        "norm_before_residual": True,
        "norm_before_fc": True,
        "norm_output": True,
    },
}


def save_random(model, folder):
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape) + (parameter.ndim == 1)
    model.to(torch.bfloat16).save_pretrained(folder)
    for path in Path(folder).iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()  # such as a copy of the package's own code


def write_drafter(folder, layer=None, without=(), draft_vocab_size=20, **options):
    layer = {"model_type": "llama", "num_hidden_layers": 1} | SIZES | (layer or {})
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=transformers.AutoConfig.for_model(**layer),
        draft_vocab_size=draft_vocab_size,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=NUM_DRAFTS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path="verifier", architectures=["Qwen3ForCausalLM"]),
        ),
        **options,
    )
    model = Eagle3DraftModel(config)
    if draft_vocab_size < VOCAB_SIZE:
        kept = torch.randperm(VOCAB_SIZE)[:draft_vocab_size].sort().values
        model.d2t.copy_(kept - torch.arange(draft_vocab_size))
        model.t2d[kept] = True
    save_random(model, folder)
    tensors = load_file(f"{folder}/model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if name not in without}
    save_file(kept, f"{folder}/model.safetensors", {"format": "pt"})


def load_drafter(folder, without=()):
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config)
    # The package borrows what is NaN, but transformers has filled an absent head with noise.
    for name in without:
        model.get_parameter(name).fill_(torch.nan)
    model.load_verifier_weights()
    return model.float().eval()


def draft(model, aux_layer_ids, token_ids):
    """The package unrolls only along given tokens, so each of its drafts is given back to it."""
    row = len(token_ids) - 2
    aux_hidden_states = torch.cat(
        [aux_layer_ids[at][:, : row + 1] for at in model.target_layer_ids], -1
    )
    steps = []
    hook = model.lm_head.register_forward_hook(lambda *call: steps.append(call[-1][0, row]))
    for count in range(1, NUM_DRAFTS + 1):
        steps.clear()
        following = torch.tensor([token_ids[1:]])
        padded = torch.nn.functional.pad(aux_hidden_states, (0, 0, 0, count - 1))
        model(padded, following, torch.zeros_like(following), ttt_steps=count)
        choice = int(steps[-1].argmax())
        token_ids = [*token_ids, choice + (0 if model.d2t is None else int(model.d2t[choice]))]
    hook.remove()
    return torch.stack(steps), torch.tensor(token_ids[-NUM_DRAFTS:])


@torch.no_grad()
def main():
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    os.chdir(OUT)  # so that the drafters name their verifier by a relative path
    torch.manual_seed(0)
    config = transformers.Qwen3Config(num_hidden_layers=8, max_position_embeddings=64, **SIZES)
    save_random(transformers.Qwen3ForCausalLM(config), "verifier")
    verifier = transformers.Qwen3ForCausalLM.from_pretrained("verifier", dtype=torch.float32)
    token_ids = torch.randint(VOCAB_SIZE, [NUM_PROMPT_TOKENS]).tolist()
    for _ in range(NUM_STEPS):
        output = verifier(torch.tensor([token_ids]), output_hidden_states=True)
        token_ids.append(int(output.logits[0, -1].argmax()))

    golden = {"prompt": torch.tensor(token_ids[:NUM_PROMPT_TOKENS])}
    for name, options in CASES.items():
        write_drafter(name, **options)
        model = load_drafter(name, options.get("without", ()))
        ends = range(NUM_PROMPT_TOKENS + 1, len(token_ids) + 1)
        steps = [draft(model, output.hidden_states, token_ids[:end]) for end in ends]
        golden[f"{name}.logits"], golden[f"{name}.drafts"] = map(
            torch.stack, zip(*steps, strict=True)
        )
    save_file(golden, "drafts.safetensors")


if __name__ == "__main__":
    main()
