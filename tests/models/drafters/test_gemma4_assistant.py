"""Gemma 4's assistant, against transformers' own on the KV of transformers' target."""

import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.models import kv_layout
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from tests.kit.gemma4 import LARGE, PlainAssistant, write_assistant, write_gemma4
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import WIDE

COUNT = 4
PUBLISHED = "google/gemma-4-E2B-it"


@pytest.fixture(scope="module")
def model(model_of):
    return model_of("gemma4")


@pytest.fixture(scope="module")
def assistant(model, tmp_path_factory):
    return write_assistant(tmp_path_factory.mktemp("assistant"), model)


def assert_drafts_after_each_step(rig, model, assistant, parts, nums_right):
    """Before each step, the drafts are replaced by that many right ones and then wrong ones."""
    plain = PlainAssistant(assistant, oracle := oracle_for(model))
    answer, request = oracle.greedy(parts, 16)[0], rig.add(*parts, max_tokens=30)
    while not output(request):
        rig.step()
    for num_right in nums_right:
        done = len(output(request))
        expected = plain.draft(parts, answer[:done], COUNT)
        assert_same(torch.cat(rig.draft_logits[-COUNT:]).cpu(), expected)
        assert request.drafts == expected.argmax(-1).tolist()
        request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done : done + COUNT])]
        rig.step()
        assert output(request) == answer[: done + num_right + 1]
    rig.scheduler.finish(request)
    return request


def test_drafts_after_accepted_and_rejected_ones_and_after_a_prefix_hit(model, assistant):
    rig, parts = Rig(model, assistant, [2, 5], max_num_batched_tokens=7), (WIDE, "What?")
    assert_drafts_after_each_step(rig, model, assistant, parts, [0, 4, 2, 0])
    again = assert_drafts_after_each_step(rig, model, assistant, parts, [1])
    assert again.num_prompt_tokens - again.num_cached_tokens <= 4


def test_a_whole_head_in_plain_torch_with_the_copied_layers_on_two_stages(tmp_path):
    model = write_gemma4(tmp_path / "target", **LARGE)
    assistant = write_assistant(tmp_path / "assistant", model, has_clusters=False)
    rig = Rig(model, assistant, [2], device_config=DeviceConfig.on_cpu("float32"))
    assert_drafts_after_each_step(rig, model, assistant, ("Hello",), [1, 0])


def test_a_batch_that_is_short_of_pages_and_loses_its_workers(model, assistant, monkeypatch):
    """It has one page table, since windows would free more pages than the answers need."""
    monkeypatch.setattr(kv_layout, "_MAX_GROUPS", 1)
    prompts = [("Hello there",), (WIDE, "What?")]
    rig = Rig(model, assistant, [3], enable_prefix_caching=False, num_pages=29)
    plain = PlainAssistant(assistant, oracle := oracle_for(model))
    requests = [rig.add(*parts, max_tokens=16) for parts in prompts]
    for step in range(100):
        if step == 20:
            rig.lose_workers()
        if not rig.step():
            break
        for parts, request in zip(prompts, requests, strict=True):
            if request.drafts and not request.is_finished and step % 8 == 7:
                expected = plain.draft(parts, output(request), len(request.drafts))
                assert request.drafts == expected.argmax(-1).tolist()
    assert rig.stats.preemptions > 0 and step > 20
    for parts, request in zip(prompts, requests, strict=True):
        oracle.assert_greedy(parts, 16, output(request))


def test_sampled_drafts_use_the_targets_noise_at_every_depth(model, tmp_path):
    """At this temperature only the noise decides, so a draft is right only if its noise is."""
    rig = Rig(model, write_assistant(tmp_path, model, has_clusters=False))
    request = rig.add("Hello", max_tokens=11, ignore_eos=True)
    request.sampling = type(request.sampling)(temperature=1e4, seed=5)
    rig.run()
    assert rig.stats.decode_steps == 10 // (COUNT + 1)


def test_int8_rounds_the_target_and_the_drafters_copy_of_its_kv(model, assistant):
    device_config, parts = replace(DeviceConfig.on_cpu(), quantization="int8"), ("Hello",)
    rig, oracle = Rig(model, assistant, device_config=device_config), oracle_for(model)
    answer = rig.answer(*parts, max_tokens=3)
    drafted = PlainAssistant(assistant, oracle).draft(parts, answer[:1], 1)
    for actual, expected in (
        (rig.logits[0], oracle.forward(parts)[0][-1:]),
        (rig.draft_logits[0], drafted),
    ):
        both = actual.isfinite() & expected.isfinite()
        assert 0.98 < torch.cosine_similarity(actual[both], expected[both], 0) < 1 - 1e-6


def drafter_for(model, **settings):
    return PipelinePlan.validate(Settings(model=str(model), **settings)).drafter


@pytest.mark.parametrize("method", [None, "mtp"])
def test_vllms_spelling(model, assistant, method):
    config = {"method": method, "model": str(assistant), "num_speculative_tokens": 2}
    assert drafter_for(model, speculative_config=config).aux_layer_ids == (5, 6, 9)


def test_the_published_assistant_is_the_default_if_it_can_be_had(
    hub, model, assistant, monkeypatch, caplog
):
    mtp = {"speculative_config": {"method": "mtp"}}
    hub[PUBLISHED] = hub["someone/gemma-4-E2B-it"] = model
    assert drafter_for(PUBLISHED) is None
    assert f"Serving without {PUBLISHED}-assistant" in caplog.text
    for asking in mtp, {"num_speculative_tokens": 2}:
        with pytest.raises(CheckpointError, match="the hub has no such model"):
            drafter_for(PUBLISHED, **asking)

    hub[f"{PUBLISHED}-assistant"] = assistant
    hub.asked.clear()
    assert drafter_for(PUBLISHED, drafter="none") is drafter_for("someone/gemma-4-E2B-it") is None
    assert not any("assistant" in asked.path for asked in hub.asked)
    assert (
        drafter_for(PUBLISHED).name
        == drafter_for(PUBLISHED, **mtp).name
        == f"{PUBLISHED}-assistant"
    )

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert drafter_for(PUBLISHED) is None, "only its config was downloaded"


def test_what_does_not_fit_is_refused_by_its_cause(model, text_model, assistant, tmp_path):
    with pytest.raises(CheckpointError, match="drafts only for Gemma 4"):
        drafter_for(text_model, drafter=str(assistant))
    with pytest.raises(CheckpointError, match="it is a drafter; name its target"):
        drafter_for(assistant)
    with pytest.raises(CheckpointError, match="name its assistant with --drafter"):
        drafter_for(model, speculative_config={"method": "mtp"})
    with pytest.raises(StartupError, match="reads the target's KV"):
        ids = {"eagle_aux_hidden_state_layer_ids": [1]}
        drafter_for(model, drafter=str(assistant), speculative_config=ids)
    other = write_assistant(tmp_path / "other", model, head_dim=8, vocab_size=320)
    with pytest.raises(CheckpointError, match=r"size 320, .* 304; .*\(2, 8\)\], .*\(2, 12\)\]"):
        drafter_for(model, drafter=str(other))

    tensors = load_file(file := shutil.copytree(assistant, tmp_path / "copy") / "model.safetensors")
    tensors["masked_embedding.token_ordering"] += 1
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match="token_ordering reaches from 1 to 304"):
        Rig(model, file.parent)
