"""Inkling's multi-module MTP, against transformers' modules run without a cache."""

import shutil
from dataclasses import replace

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.models.device import DeviceConfig
from eyrie.models.drafters.mtp import MtpDrafter, read_mtp
from eyrie.models.errors import CheckpointError
from tests.kit.families import NUM_MTP_MODULES, write_inkling
from tests.kit.marks import slow
from tests.kit.mtp import PlainMtp
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, make_plan, output
from tests.kit.tiny import OTHER_WIDE, TALL, WIDE

# The second image is within the lookahead of the first, and so is the prompt's end of the second.
IMAGES = ("A", WIDE, TALL)


@pytest.fixture
def model(model_of):
    return model_of("inkling_mm_model")


def rig_for(model, num_modules=NUM_MTP_MODULES, cuts=(), **changes):
    return Rig(model, read_mtp(make_plan(model)[0].target, num_modules), cuts, **changes)


def expected_drafts(model, parts, answer, count=NUM_MTP_MODULES, **options):
    oracle = oracle_for(model)
    return PlainMtp(oracle.model).draft(oracle, parts, answer, count, **options)


def assert_drafts_after_each_step(rig, model, parts, nums_right):
    """Before each step, the drafts are replaced by that many right ones and then wrong ones."""
    count, answer = rig.plan.drafter.lookahead, oracle_for(model).greedy(parts, 24)[0]
    request = rig.add(*parts, max_tokens=40)
    while not output(request):
        rig.step()
    for num_right in nums_right:
        done = len(output(request))
        expected = expected_drafts(model, parts, answer[:done], count)
        assert_same(torch.cat(rig.draft_logits[-count:]), expected)
        assert request.drafts == expected.argmax(-1).tolist()
        request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done : done + count])]
        rig.step()
        assert output(request) == answer[: done + min(num_right, count) + 1]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("num_modules", [1, slow(3), NUM_MTP_MODULES])
def test_every_depth_after_any_number_of_accepted_drafts(model, num_modules, dtype):
    rig = rig_for(model, num_modules, [2, 5], device_config=DeviceConfig.on_cpu(dtype))
    assert_drafts_after_each_step(rig, model, IMAGES, [0, 0, 5, 2, 0, 1, 0])


def test_modules_with_a_chain_norm_and_the_embedding_first(tmp_path):
    model = write_inkling(tmp_path, chain_hidden_post_norm=True, mtp_hidden_states_first=False)
    assert_drafts_after_each_step(rig_for(model), model, ("Hello",), [2, 0])


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 13, 16, 28])
def test_chunks_that_end_anywhere_near_an_image_or_the_prompts_end(model, size):
    rig = rig_for(
        model, cuts=[[], [4], [1, 7]][size % 3], max_num_batched_tokens=size, num_devices=2
    )
    first_token = rig.answer(*IMAGES, max_tokens=NUM_MTP_MODULES + 2)[:1]
    logits = torch.cat(rig.draft_logits[:NUM_MTP_MODULES])
    assert_same(logits, expected_drafts(model, IMAGES, first_token))


def test_every_depth_differs_without_image_embeddings(model, monkeypatch, caplog):
    monkeypatch.setattr(MtpDrafter, "supports_multimodal_embeddings", False)
    rig = rig_for(model)
    first_token = rig.answer(*IMAGES)[:1]
    blind = torch.cat(rig.draft_logits[:NUM_MTP_MODULES])
    assert_same(blind, expected_drafts(model, IMAGES, first_token, sees_images=False))
    differences = (blind - expected_drafts(model, IMAGES, first_token)).nan_to_num().abs()
    assert (differences.amax(1) > 0.01).all()
    assert "takes no image embeddings" in caplog.text


@pytest.mark.parametrize("before", ["", slow("A"), slow("AB"), "ABC"])
def test_a_prefix_hit_stops_where_the_lookahead_reaches_another_image(model, before):
    rig, parts = rig_for(model), (before, TALL, OTHER_WIDE)
    rig.answer(before, TALL, WIDE)
    assert_drafts_after_each_step(rig, model, parts, [1, 0])
    assert 0 < rig.stats.prefix_cache_hits < 16


def test_steps_without_drafts_leave_no_hole(model):
    rig, parts = rig_for(model), ("Hello",)
    request, config = rig.add(*parts, max_tokens=40), rig.scheduler.config
    for length in 0, 0, 2, 0, 0, 0, NUM_MTP_MODULES:
        rig.scheduler.config = replace(config, num_speculative_tokens=length)
        rig.step()
    logits = torch.cat(rig.draft_logits[-NUM_MTP_MODULES:])
    assert_same(logits, expected_drafts(model, parts, output(request)))


def test_a_batch_that_is_short_of_pages_and_loses_its_workers(model):
    prompts = [("Hi",), ("Hello there",), (OTHER_WIDE, "What?"), IMAGES]
    limits = {"max_num_batched_tokens": 13, "enable_prefix_caching": False, "num_pages": 44}
    rig = rig_for(model, cuts=[3], **limits)
    requests = [rig.add(*parts, max_tokens=20) for parts in prompts]
    for step in range(400):
        if step == 45:
            rig.lose_workers()
        if not rig.step():
            break
        for parts, request in zip(prompts, requests, strict=True):
            if request.drafts and not request.is_finished and step % 5 == 0:
                expected = expected_drafts(model, parts, output(request), len(request.drafts))
                assert request.drafts == expected.argmax(-1).tolist()
    assert rig.stats.preemptions > 0
    for parts, request in zip(prompts, requests, strict=True):
        oracle_for(model).assert_greedy(parts, request.max_tokens, output(request))


def test_sampled_drafts_use_the_targets_noise_at_every_depth(model):
    """At this temperature only the noise decides, so a draft is right only if its noise is."""
    options = {"temperature": 2, "seed": 5, "max_tokens": 19, "ignore_eos": True}
    rig = rig_for(model)
    request = rig.add("Hello", **options)
    request.sampling = type(request.sampling)(temperature=1e4, seed=5)
    rig.run()
    assert rig.stats.decode_steps == 18 // (NUM_MTP_MODULES + 1)
    assert rig.answer("Hello", **options) == Rig(model).answer("Hello", **options)


@pytest.mark.parametrize(
    ("options", "num_modules"),
    [
        ({}, 3),
        ({"speculative_config": {"method": "mtp"}}, 3),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 5}}, 5),
        ({"num_speculative_tokens": 1}, 1),
    ],
)
def test_the_modules_are_found_in_the_targets_checkpoint(model, options, num_modules):
    config = PipelinePlan.build(Settings(model=str(model), **options)).scheduler_config
    assert (config.num_speculative_tokens, config.lookahead) == (num_modules, num_modules)


def test_mtp_gives_way_to_a_named_drafter_or_to_none(model, drafter):
    assert PipelinePlan.build(Settings(model=str(model), drafter="none")).drafter is None
    plan = PipelinePlan.build(Settings(model=str(model), drafter=str(drafter)))
    assert (plan.drafter.name, plan.scheduler_config.lookahead) == (str(drafter), 1)


def test_what_cannot_be_served_is_refused_by_its_cause(model, text_model, drafter, tmp_path):
    mtp = {"speculative_config": {"method": "mtp"}}
    with pytest.raises(CheckpointError, match=r"is 6, but .* has 5 MTP modules"):
        PipelinePlan.build(Settings(model=str(model), num_speculative_tokens=6))
    with pytest.raises(CheckpointError, match="has no MTP modules"):
        PipelinePlan.build(Settings(model=str(text_model), **mtp))
    with pytest.raises(StartupError, match="in the target's own checkpoint"):
        PipelinePlan.build(Settings(model=str(model), drafter=str(drafter), **mtp))

    stripped = shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("mtp.*"))
    assert PipelinePlan.build(Settings(model=str(stripped))).drafter is None
    with pytest.raises(CheckpointError, match="has no MTP modules"):
        PipelinePlan.build(Settings(model=str(stripped), **mtp))
