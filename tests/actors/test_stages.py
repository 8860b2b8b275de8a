"""Stages against transformers, however the layers, the prompt and the batch are cut."""

from itertools import combinations

import pytest
import torch

from eyrie.actors.stage import StageWorker
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.loading.tensor_files import TensorFiles
from tests.kit import tiny
from tests.kit.marks import slow
from tests.kit.oracle import PlainEagle3, assert_same
from tests.kit.rig import Rig, make_plan, output
from tests.kit.tiny import NUM_LAYERS, OTHER_WIDE, TALL, WIDE

PROMPTS = [("Hello there",), (WIDE, "What?"), ("A", WIDE, "or", TALL, "?")]
EVERY_CUT = [cut for n in range(NUM_LAYERS) for cut in combinations(range(1, NUM_LAYERS), n)]


@pytest.mark.parametrize(
    ("aux_layer_ids", "max_num_stages"),
    [((0, 1, NUM_LAYERS), 3), slow((0, 1, NUM_LAYERS), NUM_LAYERS), slow((2, 4, 5), NUM_LAYERS)],
)
def test_every_stage_cut_gives_the_reference_aux_hidden_states_and_draft_logits(
    vision_model, oracle, tmp_path, aux_layer_ids, max_num_stages
):
    drafter, parts = tiny.write_drafter(tmp_path, aux_layer_ids), (WIDE, "?")
    prompt = oracle.inputs(*parts).input_ids[0].tolist()
    first_token = oracle.greedy(parts, 1)[0]
    logits, hidden_states = oracle.forward(parts)
    draft_logits = PlainEagle3(drafter, oracle).draft(hidden_states, prompt + first_token, 3)
    for cuts in (each for each in EVERY_CUT if len(each) < max_num_stages):
        rig = Rig(vision_model, drafter, cuts)
        rig.add(*parts)
        while not rig.logits:
            rig.step()
        assert_same(rig.logits[0], logits[-1:])
        assert_same(
            rig.valid_aux_hidden_states(),
            torch.cat([hidden_states[layer] for layer in aux_layer_ids], -1),
        )
        assert_same(torch.cat(rig.draft_logits), draft_logits)


def test_a_mixed_batch_short_of_pages_gives_each_request_its_own_text(
    vision_model, drafter, oracle
):
    rig = Rig(vision_model, drafter, [4], num_pages=36, max_num_batched_tokens=11, num_devices=2)
    prompts = [*PROMPTS, (OTHER_WIDE, "What?"), ("Hi",), ("Hello there, again",)]
    requests = [rig.add(*parts, max_tokens=40) for parts in prompts]
    rig.run()
    assert rig.stats.preemptions > 0
    for parts, request in zip(prompts, requests, strict=True):
        oracle.assert_greedy(parts, 40, output(request))


def test_a_stage_reads_only_its_own_tensors(vision_model, monkeypatch):
    plan = make_plan(vision_model, cuts=[2, 5])[0]
    read, real = [], TensorFiles.__getitem__
    monkeypatch.setattr(TensorFiles, "__getitem__", lambda f, n: read.append(n) or real(f, n))
    owned = [["embed_tokens", 0, 1], [2, 3, 4], [5, 6, 7, "norm", "lm_head"]]
    for rank, expected in enumerate(owned):
        read.clear()
        StageWorker(plan, select_backend(DeviceConfig.on_cpu()), rank, send=None)
        parts = {n.removeprefix("model.text_model.").removeprefix("layers.") for n in read}
        assert {part.split(".")[0] for part in parts} == set(map(str, expected))
