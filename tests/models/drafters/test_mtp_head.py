"""Qwen3.5's MTP head, against transformers' module run without a cache."""

import shutil

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.device import DeviceConfig
from tests.kit.edits import edit_json
from tests.kit.mtp import PlainMtpHead
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import TALL, WIDE

IMAGES = ("A", WIDE, TALL, "?")


@pytest.fixture
def model(model_of):
    return model_of("qwen3_5")


@pytest.mark.parametrize(
    ("model_type", "parts", "dtype"),
    [
        ("qwen3_5", IMAGES, "auto"),
        ("qwen3_5_moe", IMAGES, "float32"),
        ("qwen3_5_text", ("Hello",), "auto"),
    ],
    ids=["dense", "experts", "text"],
)
def test_every_depth_after_any_number_of_accepted_drafts(model_of, model_type, parts, dtype):
    model, count = model_of(model_type), 4
    options = {"device_config": DeviceConfig.on_cpu(dtype), "num_speculative_tokens": count}
    rig, oracle = Rig(model, None, [2, 5], max_num_batched_tokens=7, **options), oracle_for(model)
    plain, answer = PlainMtpHead(oracle), oracle.greedy(parts, 16)[0]
    for is_cached in False, True:
        request = rig.add(*parts, max_tokens=40)
        while not output(request):
            rig.step()
        assert (request.num_cached_tokens > 0) == is_cached
        for num_right in [1] if is_cached else [0, count, 2, 0]:
            done = len(output(request))
            expected = plain.draft(parts, answer[:done], count)
            assert_same(torch.cat(rig.draft_logits[-count:]), expected)
            request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done:][:count])]
            rig.step()
            assert output(request) == answer[: done + num_right + 1]
        assert_same(rig.logits[-1][num_right], oracle.forward(parts, output(request)[:-1])[0][-1])
        rig.scheduler.finish(request)


@pytest.mark.parametrize(
    ("options", "num_drafts"),
    [
        ({}, 7),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, 1),
        ({"speculative_config": {"method": "qwen3_next_mtp", "num_speculative_tokens": 9}}, 9),
    ],
)
def test_the_head_is_found_in_the_targets_checkpoint(model, options, num_drafts):
    plan = PipelinePlan.build(Settings(model=str(model), **options))
    config = plan.scheduler_config
    assert (plan.drafter.name, config.lookahead) == ("mtp", 1)
    assert (config.num_speculative_tokens, config.adaptive_draft_length) == (
        num_drafts,
        not options,
    )


def test_a_head_that_is_absent_or_of_another_kind_is_left_out(model, tmp_path):
    stripped = shutil.copytree(model, tmp_path / "a", ignore=shutil.ignore_patterns("mtp.*"))
    deeper = shutil.copytree(model, tmp_path / "b")
    edit_json(deeper / "config.json", "text_config", mtp_num_hidden_layers=2)
    for folder in stripped, deeper:
        assert PipelinePlan.build(Settings(model=str(folder))).drafter is None
