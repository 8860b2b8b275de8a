"""Stages against transformers, however the layers, the prompt and the batch are cut."""

from itertools import combinations

import pytest
import torch

from eyrie.actors.stage import StageWorker
from eyrie.models.checkpoint import TensorFiles
from eyrie.models.placement import Placement
from tests.kit import tiny
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, output, plan
from tests.kit.tiny import NUM_LAYERS, OTHER_WIDE, TALL, WIDE

PROMPTS = [("Hello there",), (WIDE, "What?"), ("A", WIDE, "or", TALL, "?")]
EVERY_CUT = [cut for n in range(NUM_LAYERS) for cut in combinations(range(1, NUM_LAYERS), n)]


@pytest.mark.parametrize("parts", PROMPTS, ids=range(3))
def test_the_tiny_models_text_is_varied_enough_to_show_a_fault(oracle, parts):
    assert len(set(oracle.greedy(parts, 20)[0])) >= 10


@pytest.mark.parametrize("taps", [(2, 4, 5), (0, 1, NUM_LAYERS)])
def test_every_stage_cut_gives_the_reference_taps_and_draft_logits(
    vision_model, oracle, tmp_path, taps
):
    drafter, parts = tiny.write_drafter(tmp_path, taps), (WIDE, "?")
    prompt = oracle.inputs(*parts).input_ids[0].tolist()
    first_token = oracle.greedy(parts, 1)[0]
    logits, boundaries = oracle.forward(parts)
    draft_logits = PlainEagle3(drafter, oracle).draft(boundaries, prompt + first_token, 3)
    for cuts in EVERY_CUT:
        rig = Rig(vision_model, drafter, cuts)
        rig.add(*parts)
        while not rig.logits:
            rig.step()
        assert_same(rig.logits[0], logits[-1:])
        assert_same(rig.valid_taps(), torch.cat([boundaries[tap] for tap in taps], -1))
        assert_same(torch.cat(rig.draft_logits), draft_logits)


def test_every_chunk_size_gives_the_same_logits_taps_and_draft_logits(
    vision_model, drafter, oracle
):
    parts = PROMPTS[2]
    prompt = oracle.inputs(*parts).input_ids[0].tolist()
    logits, boundaries = oracle.forward(parts)
    following = prompt + oracle.greedy(parts, 1)[0]
    draft_logits = PlainEagle3(drafter, oracle).draft(boundaries, following, 3)
    for size in range(1, len(prompt) + 1):
        rig = Rig(vision_model, drafter, [3], max_num_batched_tokens=size, max_flights=2)
        rig.add(*parts)
        while not rig.logits:
            rig.step()
        assert_same(rig.logits[0], logits[-1:])
        assert_same(rig.valid_taps(), torch.cat([boundaries[tap] for tap in (2, 4, 5)], -1))
        assert_same(torch.cat(rig.draft_logits), draft_logits)


@pytest.mark.parametrize("cuts", [[], [4], [3, 6]])
@pytest.mark.parametrize("speculates", [False, True])
def test_greedy_text_is_transformers_cold_and_cached(
    vision_model, drafter, oracle, cuts, speculates
):
    rig = Rig(vision_model, drafter if speculates else "none", cuts)
    for is_cached in False, True:
        for parts in PROMPTS:
            request = rig.add(*parts, max_tokens=20)
            rig.run()
            oracle.assert_greedy(parts, 20, output(request))
            assert (request.num_prompt_tokens - request.num_cached_tokens <= 4) == is_cached


def test_a_mixed_batch_short_of_pages_gives_each_request_its_own_text(
    vision_model, drafter, oracle
):
    rig = Rig(vision_model, drafter, [4], num_pages=36, max_num_batched_tokens=11, max_flights=2)
    prompts = [*PROMPTS, (OTHER_WIDE, "What?"), ("Hi",), ("Hello there, again",)]
    requests = [rig.add(*parts, max_tokens=40) for parts in prompts]
    rig.run()
    assert rig.counters.preemptions > 0
    for parts, request in zip(prompts, requests, strict=True):
        oracle.assert_greedy(parts, 40, output(request))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}},
        {"max_shard_size": "50KB"},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_text_checkpoints_give_transformers_float32_logits(tmp_path, variant):
    model, parts = tiny.write_llama(tmp_path, **variant), ("Once upon a time",)
    rig = Rig(model, cuts=[5])
    answer = rig.answer(*parts, ignore_eos=True)
    logits, _ = oracle_for(model).forward(parts, answer[:-1])
    assert_same(torch.cat(rig.logits), logits[-len(answer) :])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_worker_computes_in_its_placements_dtype(vision_model, drafter, oracle, dtype):
    rig = Rig(vision_model, drafter, [4], placement=Placement.on_cpu(dtype))
    rig.answer(*PROMPTS[1])
    computed = [rig.logits[0], rig.blocks[0].taps, rig.draft_logits[0]]
    assert {tensor.dtype for tensor in computed} == {getattr(torch, dtype)}
    expected = oracle.forward(PROMPTS[1])[0][-1:]
    torch.testing.assert_close(rig.logits[0].float(), expected, atol=0.2, rtol=0)


def test_a_stage_reads_only_its_own_tensors(vision_model, monkeypatch):
    blueprint = plan(vision_model, cuts=[2, 5])[0]
    read, real = [], TensorFiles.__getitem__
    monkeypatch.setattr(TensorFiles, "__getitem__", lambda f, n: read.append(n) or real(f, n))
    owned = [["embed_tokens", 0, 1], [2, 3, 4], [5, 6, 7, "norm", "lm_head"]]
    for rank, expected in enumerate(owned):
        read.clear()
        StageWorker(blueprint, rank, send=None)
        parts = {n.removeprefix("model.text_model.").removeprefix("layers.") for n in read}
        assert {part.split(".")[0] for part in parts} == set(map(str, expected))
