"""What is settled before any worker loads: the stages, and whether the drafter fits."""

import json
import re

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.drafters.eagle3 import Eagle3Spec
from eyrie.models.errors import CheckpointError
from tests.kit import tiny
from tests.kit.eagle import PlainEagle

IDS = "eagle_aux_hidden_state_layer_ids"


def draw(model, **values):
    return PipelinePlan.build(Settings.parse({"model": str(model)} | values))


def assert_refused(model, drafter, cause, **speculative):
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        draw(model, drafter=str(drafter), speculative_config=speculative)


def test_the_head_counts_towards_the_last_stage(tmp_path):
    model = tiny.write_llama(tmp_path, vocab_size=1152)  # a head of four layers' weights
    assert draw(model, pipeline_parallel_size=2).stages == (range(6), range(6, 8))
    assert draw(model, stage_layers="1,2,5").stages == (range(1), range(1, 3), range(3, 8))


def test_vllms_spelling_names_a_method_but_the_checkpoint_decides(model_of, drafter):
    spelling = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 5}
    plan = draw(model_of("qwen3"), speculative_config=json.dumps(spelling))
    assert isinstance(plan.drafter.drafter_config.spec, Eagle3Spec)
    assert plan.scheduler_config.num_speculative_tokens == 5


def test_the_checkpoints_layer_ids_can_be_replaced(text_model, drafter, tmp_path):
    flat = tiny.flatten_drafter(drafter, tmp_path, eagle_config={IDS: [1, 2, 3]})
    speculative = {"model": str(flat), IDS: [8, 2, 4]}
    assert draw(text_model, speculative_config=speculative).drafter.aux_layer_ids == (2, 4, 8)
    assert_refused(
        text_model, flat, "has shape [32, 96], but config.json implies [32, 64]", **{IDS: [1, 2]}
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": {"hidden_size": 64}}, "width 64, the target's are 32"),
        ({"layer": {"vocab_size": 400}}, "400 tokens, the target's 304"),
        (
            {"aux_layer_ids": (2, 4, 9)},
            "[2, 4, 9], which must be distinct and within the target's 8",
        ),
        ({"aux_layer_ids": (2, 2, 4)}, "[2, 2, 4], which must be distinct"),
        ({"without": ["d2t"]}, "drafts 100 of 304 tokens, but has no d2t"),
        ({"without": ["fc.weight"]}, "no tensor fc.weight"),
        ({"layer": {"intermediate_size": 50}}, "[48, 32], but config.json implies [50, 32]"),
        ({"layer": {"model_type": "qwen3"}}, "no tensor layers.0.self_attn.q_norm.weight"),
        ({"layer": {"model_type": "gemma"}}, "of type 'gemma', not 'llama' or 'qwen3'"),
        ({"speculators_model_type": "medusa"}, "'medusa', not 'eagle3' or 'dflash'"),
        ({"fc_norm": True, "norm_before_fc": True}, "both norm_before_fc and fc_norm"),
        ({"norm_output": "perhaps"}, "in its config, norm_output: Input should be a valid boolean"),
    ],
    ids=str,
)
def test_a_speculators_drafter_that_does_not_fit(text_model, tmp_path, options, cause):
    assert_refused(text_model, tiny.write_drafter(tmp_path, **options), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_hidden_size": 48}, "width 48, the target's are 32"),
        ({"eagle_config": {IDS: [1, 3, 9]}}, "[2, 4, 10], which must be distinct and within"),
        ({"tensors": {"d2t": None}}, "drafts 100 of 304 tokens, but has no d2t"),
        ({"tensors": {"d2t": torch.zeros(99)}}, "d2t has shape [99], but it drafts 100"),
        ({"tensors": {"d2t": torch.full([100], 205)}}, "205 to 304, but the vocabulary has 304"),
        ({"tensors": {"mask_hidden": torch.zeros(96)}}, "a parallel drafter"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"rms_norm_eps": "small"}, "'rms_norm_eps' expected float"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"layer_types": ["sliding_attention"], "sliding_window": -3}, "cannot have -3 tokens"),
        ({"fc_norm": True, "norm_before_fc": True}, "both norm_before_fc and fc_norm"),
    ],
    ids=range(11),
)
def test_a_flat_drafter_that_does_not_fit(text_model, drafter, tmp_path, changes, cause):
    assert_refused(text_model, tiny.flatten_drafter(drafter, tmp_path, **changes), cause)


def test_an_eagle_drafter_that_does_not_fit(text_model, tmp_path):
    drafter = PlainEagle("llama", vocab_size=400).write(tmp_path)
    assert_refused(text_model, drafter, "400 tokens, the target's 304")
    assert_refused(text_model, drafter, "it can read only layer 8, not [7]", **{IDS: [7]})


def test_an_eagle_drafter_is_no_model(tmp_path):
    with pytest.raises(CheckpointError, match="it is a drafter; name its target"):
        draw(PlainEagle("llama").write(tmp_path))


def test_yarn_that_was_added_to_a_config_extends_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert (
        draw(tiny.write_text_model(tmp_path, "qwen2", rope_parameters=yarn)).max_model_len == 2048
    )


def test_a_whole_model_is_no_drafter(text_model, vision_model):
    assert_refused(text_model, text_model, "8 layers to the target's 8, so it is a whole model")
    assert_refused(text_model, vision_model, "its model_type is 'idefics3'")


def test_a_drafter_whose_params_lack_a_size_is_refused(text_model, tmp_path):
    (tmp_path / "params.json").write_text(json.dumps({"dim": 7168, "kv_lora_rank": 512}))
    assert_refused(text_model, tmp_path, "in params.json, hidden_dim: Field required")
