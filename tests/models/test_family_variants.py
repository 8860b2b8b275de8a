"""What the checker of all families does not reach: other configs and file layouts of one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.cluster.errors import StartupError
from eyrie.deploy.media.layouts import LayoutCache
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.media.decode import blank_image
from eyrie.models.target import Target
from tests.kit.edits import edit_json
from tests.kit.families import MISTRAL4, write_inkling
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.quantized import Rounded, as_modelopt, scheme_of
from tests.kit.rig import Rig, make_plan
from tests.kit.tiny import write_text_model


def assert_answers_as(model, twin):
    rig, parts = Rig(model, "none", [3], max_num_batched_tokens=7), ("Once upon a time",)
    answer = rig.answer(*parts, max_tokens=3, ignore_eos=True)
    assert_same(torch.cat(rig.logits), oracle_for(twin).forward(parts, answer[:-1])[0][-3:])


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False},
        {"attention_bias": True, "norm_topk_prob": False},
    ],
    ids=str,
)
def test_latent_attentions_options(tmp_path, changes):
    model = write_text_model(tmp_path, "mistral4", **MISTRAL4 | changes)
    assert_answers_as(model, model)


def test_only_the_latent_and_one_rotary_key_are_cached(model_of):
    (stage,) = (w for w in Rig(model_of("mistral4")).pipeline.by_address.values())
    pools = [pool for kv in stage.decoder._caches for pool in kv.pools.values()]
    assert {pool.stride(0) for pool in pools} == {
        MISTRAL4["kv_lora_rank"] + MISTRAL4["qk_rope_head_dim"]
    }


def test_mscale_all_dim_does_not_scale_mistrals_scores(model_of, tmp_path):
    plain, rope = (
        model_of("mistral4"),
        MISTRAL4["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
    )
    del rope["attention_factor"]
    edit_json(shutil.copytree(plain, tmp_path / "published") / "config.json", rope_parameters=rope)
    assert_answers_as(tmp_path / "published", plain)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral4", {"n_group": 2}, "routing within 2 groups"),
        ("inkling_text", {"use_sconv": False}, "use_sconv is False, but only True"),
        ("inkling_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("inkling_text", {"sliding_window_size": 3}, "window of 3 tokens is shorter"),
    ],
)
def test_a_config_with_other_arithmetic_is_refused(model_of, tmp_path, family, changes, message):
    edit_json(shutil.copy(model_of(family) / "config.json", tmp_path / "config.json"), **changes)
    with pytest.raises(CheckpointError, match=message):
        Target.read(Checkpoint.find(str(tmp_path)))


def test_inklings_experts_in_nvfp4(tmp_path):
    twin = write_inkling(tmp_path / "dequantized", moe_intermediate_size=16)
    model = shutil.copytree(twin, tmp_path / "quantized")
    dequantized, stored = (load_file(twin / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if ".experts.w" in name]:
        experts = [Rounded(matrix, scheme_of("NVFP4")) for matrix in stored[name]]
        dequantized[name] = torch.stack([expert.dequantized for expert in experts])
        for ending, part in (
            ("", "weight"),
            (".scale", "weight_scale"),
            (".scale2", "weight_scale_2"),
        ):
            stored[name + ending] = torch.stack([as_modelopt(e)[part] for e in experts])
    save_file(dequantized, twin / "model.safetensors")
    save_file(stored, model / "model.safetensors")
    scheme = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (model / "hf_quant_config.json").write_text(json.dumps(scheme))
    assert_answers_as(model, twin)


@pytest.mark.parametrize("is_nested", [False, True])
def test_inkling_without_its_towers_under_the_published_names(model_of, tmp_path, is_nested):
    twin = model_of("inkling_mm_model")
    model = shutil.copytree(twin, tmp_path / "text", ignore=shutil.ignore_patterns("proc*"))
    tensors = {n: t for n, t in load_file(twin / "model.safetensors").items() if ".llm." in n}
    save_file(tensors, model / "model.safetensors")
    config = json.loads((twin / "config.json").read_text())
    config = config | {"vision_config": None} if is_nested else config["text_config"]
    (model / "config.json").write_text(json.dumps(config))
    assert Rig(model, None).answer("Hello") == Rig(twin).answer("Hello")


def test_an_inkling_image_has_a_longest_edge_by_default(model_of):
    vision = make_plan(model_of("inkling_mm_model"))[0].vision_model()
    layouts = (vision.measure(blank_image(n, 8), vision.default_settings) for n in (4000, 8192))
    assert [len(layout.token_ids) for layout in layouts] == [4000 // 8 + 1, 4096 // 8 + 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"longest_edge": 0}, "is 0, not a positive"), ({"size": 9}, "limit an image with longest")],
)
def test_a_mistaken_limit_on_inklings_images_is_named(model_of, settings, message):
    plan, _ = make_plan(model_of("inkling_mm_model"), image_settings=settings)
    with pytest.raises(StartupError, match=message):
        LayoutCache(plan.vision_model())
