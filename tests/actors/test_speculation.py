"""A broken drafter still gives the right text, so these also check drafts and acceptance."""

import logging
import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare

from eyrie.models.device import DeviceConfig
from tests.kit import tiny
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, Scripted, output
from tests.kit.tiny import TALL, WIDE

PARTS = (WIDE, "What?")
SAMPLINGS = [{}, {"temperature": 0.9, "seed": 5}, {"temperature": 1.2, "top_p": 0.8, "seed": -2}]


def plain_run(model, *parts, **options):
    rig = Rig(model)
    request = rig.add(*parts, **options)
    rig.run()
    return request


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
@pytest.mark.parametrize("wrong_at", [None, 0, 1, 2])
def test_scripted_drafts_are_kept_up_to_the_first_wrong_one(vision_model, sampling, wrong_at):
    options = sampling | {"max_tokens": 25, "ignore_eos": True}
    plain = plain_run(vision_model, *PARTS, **options)
    rig = Rig(vision_model, Scripted(plain.token_ids, wrong_at), [4])
    assert rig.answer(*PARTS, **options) == output(plain)
    a_step = 4 if wrong_at is None else wrong_at + 1
    assert rig.stats.decode_steps == math.ceil(24 / a_step)
    assert rig.stats.accepted_tokens == 24 - rig.stats.decode_steps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_before_residual": True},
        {"norm_before_fc": True, "norm_output": True},
        {"fc_norm": True},
        {"aux_layer_ids": (1, 3, 6, 7)},
        {"layer": {"num_hidden_layers": 2}},
        {"layer": {"layer_types": ["sliding_attention"], "sliding_window": 5}},
        {"without": ["embed_tokens.weight", "lm_head.weight"]},
        {"without": ["d2t"], "draft_vocab_size": tiny.VOCAB_SIZE},
    ],
    ids=str,
)
def test_draft_logits_equal_the_reference_after_any_number_of_accepted_drafts(
    vision_model, oracle, tmp_path, options
):
    """The real drafter runs, but the coordinator is handed scripted drafts in place of its own."""
    drafter = tiny.write_drafter(tmp_path, **options)
    script = plain_run(vision_model, *PARTS, max_tokens=30, ignore_eos=True)
    _, hidden_states = oracle.forward(PARTS, output(script))
    reference = PlainEagle3(drafter, oracle)

    rig = Rig(vision_model, drafter, [3])
    request = rig.add(*PARTS, max_tokens=30, ignore_eos=True)
    while not rig.draft_logits:
        rig.step()
    for num_right in 3, 0, 2, 1, 0, 3:
        expected = reference.draft(hidden_states, request.token_ids, 3)
        assert_same(torch.cat(rig.draft_logits[-3:]), expected)
        assert request.drafts == reference.target_ids[expected.argmax(-1)].tolist()

        known = len(request.token_ids)
        drafts = script.token_ids[known : known + 3]
        request.drafts = [(t + (j >= num_right)) % tiny.VOCAB_SIZE for j, t in enumerate(drafts)]
        rig.step()
        assert len(request.token_ids) == known + num_right + 1


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.5}], ids=str)
def test_drafts_use_the_noise_of_the_positions_that_will_verify_them(tmp_path, dtype, filters):
    """Both models have the same logits whatever the text, so every draft must be accepted."""
    model = tiny.write_llama(tmp_path / "target", num_hidden_layers=1)
    drafter = tiny.write_drafter(
        tmp_path / "drafter",
        (0, 1),
        without=["d2t", "lm_head.weight"],
        draft_vocab_size=tiny.VOCAB_SIZE,
    )
    for folder in model, drafter:
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in tensors.items():
            if name.endswith(("embed_tokens.weight", "norm.weight")):
                tensor.fill_(1)
            elif name.endswith(("o_proj.weight", "down_proj.weight", "fc.weight")):
                tensor.zero_()
        if "fc.weight" in tensors:
            tensors["fc.weight"][:, : tiny.WIDTH] = torch.eye(tiny.WIDTH)
        save_file(tensors, folder / "model.safetensors")
    rig = Rig(model, drafter, device_config=DeviceConfig.on_cpu(dtype))
    options = {"temperature": 0.8, "max_tokens": 21, "ignore_eos": True, **filters}
    requests = [rig.add("Hi" * seed, seed=seed, **options) for seed in (1, 2)]
    rig.run()
    assert len(set(output(requests[0]))) > 1 and output(requests[0]) != output(requests[1])
    assert rig.stats.accepted_tokens == rig.stats.draft_tokens == 2 * 15


def test_draft_logits_are_the_same_after_a_prefix_hit_and_in_a_batch(vision_model, drafter, oracle):
    rig = Rig(vision_model, drafter, page_size=1)
    rig.answer(WIDE, "What is")
    prompts = [(WIDE, "What was"), (WIDE, "Who"), ("Hi",)]
    requests = [rig.add(*parts, max_tokens=5 - n) for n, parts in enumerate(prompts)]
    rig.draft_logits.clear()
    rig.step()
    assert requests[0].num_cached_tokens > requests[0].images[0].positions[-1]
    chains = torch.cat(rig.draft_logits).split([1, 2, 3])  # the shortest is drafted first
    for n, (parts, request) in enumerate(zip(prompts, requests, strict=True)):
        reference = PlainEagle3(drafter, oracle)
        expected = reference.draft(oracle.forward(parts)[1], request.token_ids, 3 - n)
        assert_same(chains[2 - n], expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_drafter_without_embeddings_borrows_the_targets_on_any_split(tmp_path, tied):
    model = tiny.write_idefics3(tmp_path / "target", tied=tied)
    drafter = tiny.write_drafter(tmp_path / "drafter", without=["embed_tokens.weight"])
    oracle, runs = oracle_for(model), set()
    for cuts in [], [4], [3, 6]:
        rig = Rig(model, drafter, cuts)
        request = rig.add(*PARTS)
        rig.run()
        # Equal drafts and equal text are equal acceptance, even for a drafter that is never right.
        drafts = torch.cat(rig.draft_logits).argmax(-1).tolist()
        runs.add((*drafts, *request.token_ids))
        known = request.token_ids[: request.num_prompt_tokens + 1]
        expected = PlainEagle3(drafter, oracle).draft(oracle.forward(PARTS)[1], known, 3)
        assert_same(torch.cat(rig.draft_logits[:3]), expected)
    assert len(runs) == 1


@pytest.mark.parametrize("num_prompt_tokens", [31, 32, 33, 60, 61, 62, 63])
def test_a_drafters_own_length_limit_is_no_limit(tmp_path, num_prompt_tokens):
    model = tiny.write_llama(tmp_path / "target", max_position_embeddings=64)
    drafter = tiny.write_drafter(tmp_path / "drafter", layer={"max_position_embeddings": 32})
    parts, room = ("x" * (num_prompt_tokens - 6),), 64 - num_prompt_tokens
    rig = Rig(model, drafter, num_pages=67, page_size=1)
    request = rig.add(*parts, max_tokens=None)
    rig.run()
    assert (request.num_prompt_tokens, request.max_tokens) == (num_prompt_tokens, room)
    oracle_for(model).assert_greedy(parts, room, output(request))


def test_text_that_repeats_itself_is_drafted_by_copying(tmp_path, drafter):
    model = tiny.write_llama(tmp_path, tie_word_embeddings=True)  # it soon repeats one token
    steps = []
    for prompt_lookup in False, True:
        rig = Rig(model, drafter, prompt_lookup=prompt_lookup)
        oracle_for(model).assert_greedy(("Hi",), 40, rig.answer("Hi", max_tokens=40))
        steps.append(rig.stats.decode_steps)
    assert steps[0] > 2 * steps[1]


def test_a_seed_repeats_alone_and_in_a_mixed_batch(vision_model, drafter):
    options = {"temperature": 1, "top_k": 40, "seed": 7, "max_tokens": 30}
    alone = output(plain_run(vision_model, *PARTS, **options))
    rig = Rig(vision_model, drafter, [2, 5], num_pages=40, max_num_batched_tokens=9)
    rig.add(TALL, "Other", temperature=1, max_tokens=30)
    same, other = rig.add(*PARTS, **options), rig.add(*PARTS, **options | {"seed": 8})
    rig.add("Greedy")
    rig.run()
    assert output(same) == alone != output(other)


def test_unseeded_requests_differ(vision_model):
    rig = Rig(vision_model)
    requests = [rig.add("Hi", temperature=1, ignore_eos=True) for _ in range(20)]
    rig.run()
    assert len({tuple(output(request)) for request in requests}) == 20


@pytest.mark.parametrize("draws", [1000, pytest.param(3000, marks=pytest.mark.slow)])
def test_sampled_tokens_follow_the_target_despite_a_poor_drafter(text_model, draws):
    """The first three tokens, jointly. The drafter always proposes the greedy continuation."""
    oracle, parts = oracle_for(text_model), ("Hi",)
    chances = {(): 1.0}
    for _ in range(3):
        tops = {run: oracle.forward(parts, run)[0][-1].topk(3) for run in chances}
        chances = {
            (*run, token): chances[run] * chance
            for run, top in tops.items()
            for token, chance in zip(
                top.indices.tolist(), (top.values.double() / 0.5).softmax(0).tolist(), strict=True
            )
        }
    script = plain_run(text_model, *parts, ignore_eos=True).token_ids
    rig = Rig(text_model, Scripted(script), max_num_seqs=128, max_num_batched_tokens=512)
    options = {"temperature": 0.5, "top_k": 3, "max_tokens": 4, "ignore_eos": True}
    requests = [rig.add(*parts, seed=seed, **options) for seed in range(draws)]
    rig.run()

    seen = Counter(tuple(output(request)[:3]) for request in requests)
    assert set(seen) <= set(chances)
    assert 0.02 < rig.stats.accepted_tokens / rig.stats.draft_tokens < 0.9
    expected = [draws * chance for chance in chances.values()]
    assert chisquare([seen[run] for run in chances], expected).pvalue > 0.001


def test_an_unmarked_drafter_is_sent_no_image_embeddings_and_warns_once(vision_model, caplog):
    class LooksMarked(Scripted):
        def fuse_embeddings(self, text, images):
            raise AssertionError("having the method is no declaration")

    with caplog.at_level(logging.WARNING):
        rig = Rig(vision_model, LooksMarked([]))
        rig.answer(*PARTS)
        rig.answer(TALL)
    assert rig.blocks
    assert all(block.images is None for block in rig.blocks)
    assert caplog.text.count("LooksMarked takes no image embeddings") == 1
