"""Eagle-3 in the format of EAGLE, SpecForge and AngelSlim."""

import pytest
import torch

from tests.kit import tiny
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import TALL, WIDE, flatten_drafter, write_drafter

IDS = "eagle_aux_hidden_state_layer_ids"
WHOLE = {"without": ["d2t"], "draft_vocab_size": tiny.VOCAB_SIZE}
SPECFORGE = {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True, "norm_output": True}


def assert_drafts_as(reference, model, drafter, parts=("Hello there",)):
    """After a chunked prefill, and after two more steps."""
    rig = Rig(model, drafter, [3], max_num_batched_tokens=7)
    request = rig.add(*parts)
    for _ in range(3):
        rig.draft_logits.clear()
        while not rig.draft_logits:
            rig.step()
        aux_layer_ids = oracle_for(model).forward(parts, output(request))[1]
        assert_same(
            torch.cat(rig.draft_logits), reference.draft(aux_layer_ids, request.token_ids, 3)
        )


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, {"architectures": ["LlamaForCausalLM"], "pickled": True}),
        ({"without": ["embed_tokens.weight"]}, {"architectures": ["LlamaForCausalLMEagle3"]}),
        ({}, {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True}),
        ({"without": ["lm_head.weight"]}, {}),
        (WHOLE, {"draft_vocab_size": None}),
        ({"aux_layer_ids": (1, 3, 6)}, {IDS: [1, 3, 6]}),
        ({"aux_layer_ids": (2, 4, 8)}, {"eagle_config": {IDS: [1, 3, 7]}}),
        ({"aux_layer_ids": (2, 4, 5)}, {"eagle_config": {IDS: [2, 4, 5]}}),
        ({"aux_layer_ids": (4, 6, 8)}, {"eagle_config": {IDS: [4, 6, 8]}}),
        ({"aux_layer_ids": (1, 3, 7)}, {"aux_hidden_states_layer_ids": [0, 2, 6]}),
        ({}, {"num_hidden_layers": 40}),
        ({"layer": {"num_hidden_layers": 2}}, {}),
        ({"norm_before_fc": True}, {"eagle_config": {"norm_before_fc": True}}),
        ({"fc_norm": True, "norm_output": True}, {"fc_norm": True, "norm_output": True}),
        ({"norm_before_residual": True}, {"norm_before_residual": True}),
        ({"fc_norm": True}, SPECFORGE | {"transformers_version": "4.57.1"}),
        ({"fc_norm": True}, SPECFORGE | {"transformers_version": "5.8.1"}),
        ({"fc_norm": True, "norm_output": True}, SPECFORGE | {"transformers_version": "5.12.1"}),
        ({"fc_norm": True}, {}),
        ({"norm_before_fc": True}, {}),
    ],
    ids=str,
)
def test_it_drafts_as_its_twin_in_the_speculators_format(
    text_model, tmp_path, caplog, options, keys
):
    twin = write_drafter(tmp_path / "twin", **options)
    flat = flatten_drafter(twin, tmp_path / "flat", **keys)
    assert_drafts_as(PlainEagle3(twin, oracle_for(text_model)), text_model, flat)
    assert "no use for" not in caplog.text


def test_a_drafter_narrower_than_its_target_with_a_bias(text_model, tmp_path):
    twin = write_drafter(tmp_path / "twin", layer={"hidden_size": 16})
    fc = {"fc.weight": 0.2 * torch.randn(16, 3 * tiny.WIDTH), "fc.bias": torch.randn(16)}
    reference = PlainEagle3(twin, oracle_for(text_model))
    reference.tensors |= fc
    flat = flatten_drafter(twin, tmp_path / "flat", fc, target_hidden_size=tiny.WIDTH, bias=True)
    assert_drafts_as(reference, text_model, flat)


def test_heads_that_do_not_divide_the_width(text_model, tmp_path):
    twin = write_drafter(tmp_path / "twin")
    shapes = {
        "layers.0.self_attn.q_proj.weight": (24, 64),
        "layers.0.self_attn.o_proj.weight": (32, 24),
    }
    three_heads = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    reference = PlainEagle3(twin, oracle_for(text_model))
    reference.tensors |= three_heads
    flat = flatten_drafter(twin, tmp_path / "flat", three_heads, num_attention_heads=3)
    assert_drafts_as(reference, text_model, flat)


def test_a_drafter_without_aux_hidden_states_reads_what_the_targets_head_does(text_model, tmp_path):
    oracle = oracle_for(text_model)
    twin = write_drafter(tmp_path / "twin", aux_layer_ids=[tiny.NUM_LAYERS], norm_before_fc=True)
    reference = PlainEagle3(twin, oracle)
    reference.tensors["fc.weight"] = torch.eye(tiny.WIDTH)
    reference.tensors["input_norm.weight"] = oracle.decoder.norm.weight.data
    absent = {"fc.weight": None, "input_norm.weight": None}
    keys = {"eagle_config": {"use_aux_hidden_state": False}}
    assert_drafts_as(
        reference, text_model, flatten_drafter(twin, tmp_path / "flat", absent, **keys)
    )


@pytest.mark.parametrize(
    ("rotary", "keys", "axes"),
    [
        ({"type": "mrope", "mrope_section": [1, 2, 1]}, {}, [0, 1, 1, 2]),
        ({"type": "mrope", "mrope_section": [1, 2, 1]}, {"modal_type": "VLM"}, [0, 1, 2, 0]),
        ({"mrope_section": [2, 1, 1], "mrope_interleaved": True}, {}, [0, 1, 2, 0]),
    ],
    ids=str,
)
def test_three_axes_are_used_in_this_format_only(model_of, tmp_path, rotary, keys, axes):
    model, parts = model_of("qwen3_vl"), ("A", WIDE, TALL, "?")
    oracle = oracle_for(model)
    positions = oracle.model.model.get_rope_index(**oracle.inputs(*parts))[0][:, 0].T
    positions = torch.cat([positions, positions[-1] + torch.arange(1, 20)[:, None]])
    copied = {"rope_parameters": {"rope_theta": 10000.0} | rotary}
    twin = write_drafter(tmp_path / "twin", layer=copied)
    assert_drafts_as(PlainEagle3(twin, oracle), model, twin, parts)

    flat = flatten_drafter(twin, tmp_path / "flat", rope_scaling=rotary, **keys)
    reference = PlainEagle3(twin, oracle, mrope_positions=lambda count: positions[:count, axes])
    assert_drafts_as(reference, model, flat, parts)


def test_a_tensor_that_the_config_has_no_use_for_is_reported(text_model, tmp_path, caplog):
    extra = {"gate.weight": torch.ones(tiny.WIDTH)}
    Rig(text_model, flatten_drafter(write_drafter(tmp_path / "twin"), tmp_path / "flat", extra))
    assert "no use for its tensors ['gate.weight']" in caplog.text
