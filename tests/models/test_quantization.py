"""Quantised checkpoints against their dequantised selves, and `--quantization`."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import FIRST_STAGE
from eyrie.models.backends.cpu.linear import PackedLinear
from eyrie.models.backends.select import META
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.rounding import quantize
from tests.kit import tiny
from tests.kit.edits import edit_json
from tests.kit.families import VISION, WRITERS
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.quantized import FORMATS, Rounded, as_awq, scheme_of, write_quantized
from tests.kit.rig import Rig, logprobs_of, output
from tests.kit.tiny import WIDE

INT8 = replace(DeviceConfig.on_cpu(), quantization="int8")


@pytest.fixture
def packed(monkeypatch):
    """Every matrix that the CPU backend holds."""
    made, make = [], PackedLinear.__init__
    monkeypatch.setattr(
        PackedLinear, "__init__", lambda *a, **k: made.append(a[0]) or make(*a, **k)
    )
    return made


def share_quantized(linears):
    return sum(bool(linear.matrix.scales) for linear in linears) / len(linears)


def assert_equals_dequantized(quantized, dequantized, parts, **changes):
    rig = Rig(quantized, "none", [3], **changes)
    answer = rig.answer(*parts, max_tokens=3, ignore_eos=True)
    assert_same(torch.cat(rig.logits), oracle_for(dequantized).forward(parts, answer[:-1])[0][-3:])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_the_decoder_and_the_tower(vision_model, tmp_path, packed, name):
    folders = write_quantized(vision_model, tmp_path, FORMATS[name])
    assert_equals_dequantized(*folders, (WIDE, "?"))
    assert share_quantized(packed) > 0.3  # a group of 32 does not divide every tiny matrix
    assert_equals_dequantized(*folders, (WIDE, "?"), device_config=DeviceConfig.on_cpu("float32"))


@pytest.mark.parametrize(
    ("family", "name"),
    [(family, "fp8 by block") for family in WRITERS]
    + [
        ("gemma4", "FP8_DYNAMIC"),
        ("llama4_text", "awq"),
        ("qwen3_moe", "W8A8"),
        ("qwen2", "gptq"),
        ("qwen2_5_vl", "NVFP4"),
    ],
)
def test_each_family_with_its_experts_biases_and_reordered_heads(
    model_of, tmp_path, packed, family, name
):
    folders = write_quantized(model_of(family), tmp_path, FORMATS[name])
    assert_equals_dequantized(*folders, (WIDE, "?") if family in VISION else ("Hello",))
    assert share_quantized(packed) > 0.3


@pytest.mark.parametrize(
    ("name", "shape", "along_outputs"),
    [("w_scale", (2, 1, 16), True), ("w_scale", (2, 16, 1), True), ("w_weight_scale", (2,), False)],
)
def test_the_scales_of_a_transposed_stack(name, shape, along_outputs):
    stack, scales = torch.randn(2, 128, 16).to(torch.float8_e4m3fn), torch.rand(shape)
    method = LinearMethod(QuantizationConfig("fp8"))
    matrices = method.load_stack(Weights({"w": stack, name: scales}, META), "w", (2, 16, 128), True)
    expected = stack.mT.float() * scales.view(2, 16 if along_outputs else 1, 1)
    assert torch.equal(torch.stack([matrix.dequantize() for matrix in matrices]), expected)


def test_a_layer_whose_parts_differ_in_format(text_model, tmp_path):
    folders = write_quantized(text_model, tmp_path, FORMATS["awq"], re.compile("embed|k_proj"))
    assert_equals_dequantized(*folders, ("Hello",))


@pytest.mark.parametrize("without", [[], ["lm_head.weight"]], ids=["own head", "target's head"])
def test_a_quantised_drafter_on_a_quantised_target(text_model, tmp_path, caplog, without):
    drafter = tiny.write_drafter(tmp_path / "drafter", without=without, draft_vocab_size=96)
    (target, plain_target), (drafter, plain_drafter) = (
        write_quantized(source, tmp_path / f"{name}s", FORMATS[name], re.compile("embed"))
        for source, name in [(text_model, "gptq"), (drafter, "W4A16")]
    )
    rig, oracle = Rig(target, drafter), oracle_for(plain_target)
    request = rig.add("Hello")
    rig.step()
    hidden_states = oracle.forward(("Hello",))[1]
    expected = PlainEagle3(plain_drafter, oracle).draft(hidden_states, request.token_ids, 3)
    assert_same(torch.cat(rig.draft_logits), expected)
    assert "no use for" not in caplog.text


def test_the_tests_pack_awq_as_the_library_reads_it():
    rounded = Rounded(torch.randn(16, 32), scheme_of("W4A16_ASYM", group_size=16))
    converted = AutoAWQConverter(group_size=16).process(
        {f"a.{n}": t for n, t in as_awq(rounded).items()}
    )
    for name in "weight_packed", "weight_zero_point":
        assert torch.equal(converted[f"a.{name}"], rounded.compress("pack-quantized")[name])


def test_modelopts_settings_in_a_file_of_their_own(text_model, tmp_path):
    folders = write_quantized(text_model, tmp_path, FORMATS["modelopt"])
    shutil.copy(text_model / "config.json", folders[0])
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folders[0] / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_equals_dequantized(*folders, ("Hello",))


def compressed(format="pack-quantized", targets=("Linear",), **weights):
    groups = {"0": {"targets": targets, "weights": {"num_bits": 4, "type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes, which is not supported"),
        ({"bits": 4, "group_size": 64}, "a method that is not stated"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3, which is not supported; supported: 4, 8"),
        ({"quant_method": "gptq", "desc_act": True, "group_size": 128}, "made without desc_act"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt"}, "not stated"),
        (compressed(actorder="group"), "actorder='group'"),
        (compressed(num_bits=6), "num_bits=6"),
        (compressed(group_size=12), "not a multiple of 8"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "format='dense'"),
        (compressed(targets=["Embedding"]), "embeddings are quantised"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_what_is_not_read_is_refused_before_any_download(
    text_model, tmp_path, monkeypatch, config, reason
):
    monkeypatch.setattr(Checkpoint, "tensors", lambda *_: pytest.fail("it wanted the weights"))
    shutil.copy(text_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=re.escape(reason)):
        PipelinePlan.build(Settings(model=str(tmp_path)))


def test_codes_are_never_taken_for_weights(text_model, tmp_path):
    quantized, _ = write_quantized(text_model, tmp_path, FORMATS["fp8 by block"])
    shutil.copy(text_model / "config.json", quantized)
    with pytest.raises(CheckpointError, match="stored as float8_e4m3fn, but no supported"):
        PipelinePlan.build(Settings(model=str(quantized)))


def test_groups_that_are_out_of_order_despite_the_config(text_model, tmp_path):
    quantized, _ = write_quantized(text_model, tmp_path, FORMATS["gptq"])
    tensors, name = load_file(quantized / "model.safetensors"), "model.layers.1.mlp.up_proj.g_idx"
    save_file(tensors | {name: tensors[name].flip(0)}, quantized / "model.safetensors")
    with pytest.raises(
        CheckpointError, match=r"layers\.1\.mlp\.up_proj has its groups out of order"
    ):
        Rig(quantized)


def test_the_flag_may_name_a_checkpoints_own_method_but_no_other(text_model, tmp_path):
    def applied(model, name):
        settings = Settings.parse({"model": str(model), "quantization": name})
        return PipelinePlan.validate(settings).device_config.quantization

    awq, fp8 = (
        write_quantized(text_model, tmp_path / n, FORMATS[n])[0] for n in ("awq", "fp8 by block")
    )
    assert [applied(awq, "awq_marlin"), applied(fp8, "fp8")] == [None, None]
    assert [applied(awq, "int8"), applied(text_model, "fp8")] == ["int8", "fp8"]
    with pytest.raises(StartupError, match="is quantised with awq; leave the flag out"):
        applied(awq, "gptq")
    with pytest.raises(StartupError, match=r"not quantised\. Only int8 and fp8"):
        applied(text_model, "awq")


@pytest.mark.parametrize(("name", "error"), [("int8", 1 / 127), ("fp8", 1 / 16)])
def test_rounding_at_load_keeps_each_weight_near_at_any_magnitude(name, error):
    weight = torch.randn(5, 70) * torch.tensor([0, 1e-12, 1e-3, 1, 1e9])[:, None]
    difference = (quantize(weight, name).dequantize() - weight).abs().amax(1)
    assert (difference <= error * weight.abs().amax(1)).all()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl_moe"])
def test_int8_quantises_all_but_routers_and_stays_near(model_of, drafter, packed, family):
    rig = Rig(model_of(family), drafter, [3], device_config=INT8)
    rig.answer(WIDE, "?", max_tokens=1)
    num_routers = tiny.NUM_LAYERS if "moe" in family else 0
    assert sum(not linear.matrix.has_int8_inputs for linear in packed) == num_routers
    expected = oracle_for(model_of(family)).forward((WIDE, "?"))[0][-1:]
    assert 0.995 < torch.cosine_similarity(rig.logits[0], expected) < 1 - 1e-6


def test_int8_gives_the_same_bits_whatever_the_chunks_the_batch_and_the_drafts(
    vision_model, drafter
):
    def logprobs(others, *arguments, **changes):
        rig = Rig(vision_model, *arguments, device_config=INT8, **changes)
        request = rig.add(WIDE, "What?", temperature=1, seed=3, max_tokens=20, logprobs=True)
        for prompt in others:
            rig.add(prompt)
        rig.run()
        return output(request), logprobs_of(request).tolist()

    assert logprobs([]) == logprobs(["Hi", "There"], drafter, [2, 5], max_num_batched_tokens=7)


def test_int8_is_counted_as_narrower(text_model):
    exact, narrow = (
        PipelinePlan.build(Settings(model=str(text_model), quantization=name)).weight_bytes(
            [FIRST_STAGE]
        )
        for name in (None, "int8")
    )
    assert 0.25 * exact < narrow < 0.4 * exact  # the tiny model is in float32
