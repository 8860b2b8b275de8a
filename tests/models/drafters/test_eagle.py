"""The first EAGLE, for each family that has one."""

import pytest
import torch

from eyrie.cluster.topology import ENCODER
from eyrie.models.drafters.plan import CheckpointPlan
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from tests.kit.eagle import PlainEagle
from tests.kit.edits import edit_json
from tests.kit.marks import slow
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import TALL, WIDE

IMAGES = ("A", WIDE, TALL, "?")


@pytest.mark.parametrize(
    ("family", "model_type", "saving"),
    [
        ("llama", "llama", "write"),
        ("qwen2", "qwen2", "write"),
        ("mistral", "mistral", "write"),
        ("mistral", "mistral", "write_as_mistral_does"),
        ("ministral3", "ministral3", "write"),
        ("ministral3", "ministral3", "write_as_mistral_does"),
        ("llama4_text", "llama4_text", "write"),
    ],
)
def test_draft_logits_after_any_number_of_accepted_drafts(
    model_of, tmp_path, caplog, family, model_type, saving
):
    oracle, eagle, parts = oracle_for(model_of(family)), PlainEagle(model_type), ("Hello there",)
    answer = oracle.greedy(parts, 16)[0]
    rig = Rig(model_of(family), getattr(eagle, saving)(tmp_path), [3])
    request = rig.add(*parts, max_tokens=30)
    rig.step()
    for num_right in 3, 0, 2, 1:
        done = len(output(request))
        expected = eagle.draft(oracle, parts, answer[:done], 3, sees_images=False)
        assert_same(torch.cat(rig.draft_logits[-3:]), expected)
        request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done : done + 3])]
        rig.step()
        assert output(request) == answer[: done + num_right + 1]
    assert "no use for" not in caplog.text


def test_a_llama_4_drafter_whose_config_has_a_number_for_a_flag(model_of, tmp_path):
    def spec():
        return CheckpointPlan.read(Checkpoint.find(str(tmp_path)), target).drafter_config.spec

    target = Target.read(Checkpoint.find(str(model_of("llama4_text"))))
    PlainEagle("llama4_text").write(tmp_path)
    expected = spec()
    edit_json(tmp_path / "config.json", attn_temperature_tuning=4)
    assert spec() == expected


@pytest.mark.parametrize(
    ("family", "model_type", "sizes"),
    [
        ("mistral3", "mistral", None),
        ("llama4", "llama4_text", (1, 5, 12)),
        slow("llama4", "llama4_text", None),
    ],
    ids=str,
)
def test_a_marked_drafter_gets_rows_one_ahead_from_a_one_image_cache(
    model_of, tmp_path, caplog, family, model_type, sizes
):
    """Chunks end just before, at and just after both ends of each image. None tries every size."""
    model, eagle = model_of(family), PlainEagle(model_type)
    oracle, drafter = oracle_for(model), eagle.write(tmp_path, prefix="model.")
    first_token = oracle.greedy(IMAGES, 1)[0]
    expected = eagle.draft(oracle, IMAGES, first_token, 3, sees_images=True)
    blind = eagle.draft(oracle, IMAGES, first_token, 3, sees_images=False)
    assert not torch.allclose(expected, blind, atol=0.01)

    prompt = Rig(model).add(*IMAGES)
    one_image = max(image.num_bytes for image in prompt.images)
    for size in sizes or range(1, prompt.num_prompt_tokens + 1):
        limits = {"encoder_cache_bytes": one_image, "max_num_batched_tokens": size}
        rig = Rig(model, drafter, [[], [4], [1, 7]][size % 3], num_devices=2, **limits)
        oracle.assert_greedy(IMAGES, 5, rig.answer(*IMAGES, max_tokens=5))
        assert_same(torch.cat(rig.draft_logits[:3]), expected)
        assert len(rig.pipeline.by_address[ENCODER].cache) == 1
    assert "takes no image embeddings" not in caplog.text


def test_llamas_drafter_is_unmarked_and_sees_placeholders(model_of, tmp_path, caplog):
    oracle, eagle = oracle_for(model_of("idefics3")), PlainEagle("llama")
    rig = Rig(model_of("idefics3"), eagle.write(tmp_path), [4], max_num_batched_tokens=9)
    answer = rig.answer(*IMAGES)
    expected = eagle.draft(oracle, IMAGES, answer[:1], 3, sees_images=False)
    assert_same(torch.cat(rig.draft_logits[:3]), expected)
    assert all(block.images is None for block in rig.blocks)
    assert caplog.text.count("takes no image embeddings") == 1
