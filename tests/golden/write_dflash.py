"""Has `speculators` and Z Lab's `dflash` write tiny DFlash checkpoints, and records their logits.

Run it after `write_speculators.py`, whose verifier and prompt it uses, and in its environment:

    /tmp/speculators/bin/pip install --no-deps dflash==0.1.0
    /tmp/speculators/bin/python tests/golden/write_dflash.py
"""

import os
import shutil
from pathlib import Path

import dflash.model as zlab
import torch
import transformers
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from write_speculators import LLAMA3, NUM_STEPS, SIZES, VOCAB_SIZE, save_random

OUT, VERIFIER = Path(__file__).parent / "dflash", "../speculators/verifier"
BLOCK_SIZE, MASK = 5, 37
LAYERS = SIZES | {"num_hidden_layers": 2}
MIXED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "use_sliding_window": True,
}
SLIDING = MIXED | {"layer_types": ["sliding_attention"] * 2}
# The trainer copies its target's settings, and rotates whole heads by plain indices all the same.
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 1]}
SPECULATORS = {
    "defaults": {},
    "whole_vocabulary": {"draft_vocab_size": VOCAB_SIZE},
    "sample_from_anchor": {"sample_from_anchor": True},
    "causal_window": {"layer": MIXED},
    "non_causal_window": {"layer": SLIDING, "sliding_window_non_causal": True},
    "llama_config": {
        "layer": MIXED | {"model_type": "llama", "attention_bias": True, "rope_parameters": LLAMA3}
    },
    "mrope": {"layer": {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25}}},
}
NAMED = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6]}
SCALES = {"input_embedding_scale": 4.0, "output_multiplier": 1.5, "final_logit_softcapping": 3.0}
ZLAB = {
    "defaults": {"block_size": BLOCK_SIZE, "dflash_config": {"mask_token_id": MASK}},
    "causal_window": MIXED | {"dflash_config": NAMED | {"block_size": BLOCK_SIZE}},
    "non_causal_window": SLIDING
    | {"is_causal": False, "block_size": BLOCK_SIZE, "dflash_config": NAMED},
    "scales": {"block_size": BLOCK_SIZE, "dflash_config": NAMED | SCALES},
}


def write_speculators(folder, layer=None, draft_vocab_size=20, **options):
    layer = {"model_type": "qwen3"} | LAYERS | (layer or {})
    config = DFlashSpeculatorConfig(
        transformer_layer_config=transformers.AutoConfig.for_model(**layer),
        draft_vocab_size=draft_vocab_size,
        block_size=BLOCK_SIZE,
        aux_hidden_state_layer_ids=[1, 4, 7],
        mask_token_id=MASK,
        speculators_config=SpeculatorsConfig(
            algorithm="dflash",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=BLOCK_SIZE - 1)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=VERIFIER, architectures=["Qwen3ForCausalLM"]),
        ),
        **options,
    )
    model = DFlashDraftModel(config)
    if draft_vocab_size < VOCAB_SIZE:
        kept = torch.randperm(VOCAB_SIZE)[:draft_vocab_size].sort().values
        model.d2t.copy_(kept - torch.arange(draft_vocab_size))
        model.t2d[kept] = True
    save_random(model, folder)


def record_speculators(folder, verifier, prompt):
    """One training pass, whose loss mask leaves it only the anchors that decoding would have."""
    config = DFlashSpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    token_ids = verifier.generate(prompt, max_new_tokens=NUM_STEPS + BLOCK_SIZE, do_sample=False)
    states = verifier(token_ids, output_hidden_states=True).hidden_states
    is_anchor = torch.zeros_like(token_ids)
    is_anchor[:, prompt.shape[1] :][:, :NUM_STEPS] = 1
    aux_hidden_states = torch.cat([states[at] for at in model.target_layer_ids], -1)
    _, logits, _, is_trained, _ = model._backbone_forward(
        aux_hidden_states, token_ids, is_anchor, states[-1], 0 * token_ids, max_anchors=NUM_STEPS
    )
    # Only an anchor's own place is under the loss mask in every block.
    first = 0 if is_trained[0, 0] else 1
    logits = logits.view(NUM_STEPS, BLOCK_SIZE, -1)[:, first:]
    choices = logits.argmax(-1)
    return logits, choices if model.d2t is None else choices + model.d2t[choices]


def write_zlab(folder, **options):
    config = transformers.Qwen3Config(num_target_layers=8, **LAYERS | options)
    save_random(zlab.DFlashDraftModel(config), folder)


def record_zlab(folder, verifier, prompt):
    """The package's own decoding loop. A random drafter's drafts are all rejected."""
    model = zlab.DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
    steps, compute_logits = [], model.compute_logits
    model.compute_logits = lambda *given: steps.append(compute_logits(*given)) or steps[-1]
    token_ids = model.spec_generate(verifier, prompt, NUM_STEPS + BLOCK_SIZE, None)
    logits = torch.cat(steps[:NUM_STEPS])
    drafts = logits.argmax(-1)
    assert (drafts[:, 0] != token_ids[0, prompt.shape[1] + 1 :][:NUM_STEPS]).all()
    return logits, drafts


@torch.no_grad()
def main():
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    os.chdir(OUT)  # so that the drafters name their verifier by a relative path
    torch.manual_seed(0)
    verifier = transformers.Qwen3ForCausalLM.from_pretrained(VERIFIER, dtype=torch.float32)
    prompt = load_file("../speculators/drafts.safetensors")["prompt"]
    golden = {"prompt": prompt}
    for package, cases, write, record in [
        ("speculators", SPECULATORS, write_speculators, record_speculators),
        ("zlab", ZLAB, write_zlab, record_zlab),
    ]:
        for case, options in cases.items():
            write(name := f"{package}_{case}", **options)
            logits, drafts = record(name, verifier, prompt[None])
            golden |= {f"{name}.logits": logits.contiguous(), f"{name}.drafts": drafts}
    save_file(golden, "drafts.safetensors")


if __name__ == "__main__":
    main()
