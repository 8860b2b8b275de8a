"""Adapters as trainers save them, and those that are refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import SettingsError, StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import ENCODER
from eyrie.models.errors import CheckpointError
from eyrie.models.lora.tensor_names import group_by_module, served_name
from eyrie.models.spec import TensorNames
from tests.kit import tiny
from tests.kit.adapters import WEIGHTS, Adapted, edit_config, edit_tensors
from tests.kit.hub import files_in, use_cache
from tests.kit.training import fact, train, write_lines

LAYER = "base_model.model.model.text_model.layers.0"
Q = f"{LAYER}.self_attn.q_proj"
TABLE = "model.text_model.embed_tokens.weight"
REFUSALS = CheckpointError, StartupError


def plan_for(model, *folders, **settings):
    modules = [f"tuned{n or ''}={folder}" for n, folder in enumerate(folders)]
    return PipelinePlan.build(Settings(model=str(model), lora_modules=modules, **settings))


@pytest.mark.parametrize(
    ("stored", "served"),
    [
        (
            "base_model.model.model.layers.3.mlp.up_proj",
            "model.language_model.layers.3.mlp.up_proj",
        ),
        ("base_model.model.language_model.model.layers.3.x", "model.language_model.layers.3.x"),
        ("base_model.model.model.language_model.layers.3.x", "model.language_model.layers.3.x"),
        ("model.layers.3._checkpoint_wrapped_module.x", "model.language_model.layers.3.x"),
        ("_orig_mod.base_model.model.visual.merger.mlp.0", "model.visual.merger.mlp.0"),
        ("base_model.model.model.visual.blocks.1.attn.qkv", "model.visual.blocks.1.attn.qkv"),
        ("base_model.model.language_model.lm_head", "lm_head"),
    ],
)
def test_prefixes_of_old_and_new_transformers(stored, served):
    (module,) = group_by_module([f"{stored}.lora_A.weight", f"{stored}.lora_B.default.weight"])
    assert served_name(module, TensorNames("model.language_model"), ["model.visual"]) == served


def test_other_trainers_keys_and_a_pickle_change_nothing(vision_model, everywhere, copy):
    edit_config(
        copy, unsloth_fixed=True, rank_pattern=None, target_parameters=[], modules_to_save=[]
    )
    edit_config(copy, base_model_name_or_path=None, init_lora_weights="gaussian", lora_alpha=7.0)
    torch.save(load_file(copy / WEIGHTS), copy / "adapter_model.bin")
    (copy / WEIGHTS).unlink()
    usual, other = plan_for(vision_model, everywhere.folder, copy).target.adapters
    assert usual.modules == other.modules and usual.num_in_encoder == 7


def pair(module, a=(5, tiny.WIDTH), b=(48, 5)):
    return {f"{module}.lora_A.weight": torch.ones(a), f"{module}.lora_B.weight": torch.ones(b)}


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens is not supported"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "LoRA on routed experts"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights is 'pissa_niter_4'"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern in adapter_config.json"),
        ({"r": 4}, {}, "has rank 5, but adapter_config.json gives it 4"),
        ({"use_dora": True}, {}, "has no lora_magnitude_vector"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(48)}, "use_dora is off"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(2, 2)}, "lm_head.*modules_to_save"),
        ({}, {"lm_head.weight": torch.ones(2), TABLE: torch.ones(2)}, "a resized vocabulary"),
        ({}, {f"{Q}.lora_B.bias": torch.ones(48)}, "lora_B.bias, but a trained bias"),
        ({}, {"model.embed_tokens.lora_embedding_A": torch.ones(2)}, "LoRA on embeddings"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj has no lora_B"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(0)}, "ZeRO-3"),
        ({}, {f"{Q}.lora_B.weight": torch.full((48, 5), torch.nan)}, "finite floats"),
        ({}, pair("patch_embedding", (5, 3, 4, 4), (16, 5, 1, 1)), "not convolutions"),
        ({}, pair(Q, b=(47, 5)), r"q_proj to have shape \[47, 32\], not \[48, 32\]"),
        ({}, pair(f"{LAYER}.mlp.experts.0.up_proj"), "adapts .*experts.0.up_proj, which"),
        ({}, pair("model.layers.0.self_attn.q_proj"), "q_proj twice"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(vision_model, copy, config, tensors, words):
    edit_config(copy, **config)
    edit_tensors(copy, lambda old: {n: t for n, t in (old | tensors).items() if t is not None})
    with pytest.raises(REFUSALS, match=f"cannot serve the adapter tuned: .*{words}"):
        plan_for(vision_model, copy)


def test_a_clone_without_its_large_files_is_named_as_one(vision_model, copy):
    (copy / WEIGHTS).write_text("version https://git-lfs.example/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(REFUSALS, match="Git LFS pointer"):
        plan_for(vision_model, copy)


def test_a_trainers_folder_of_checkpoints_points_to_the_one_inside(vision_model, copy):
    for model, *folders in [copy.parent], [vision_model, copy.parent]:
        with pytest.raises(REFUSALS, match=f"did you mean {copy}"):
            plan_for(model, *folders)


def test_each_refused_adapter_has_its_own_line_among_other_faults(vision_model, copy):
    edit_config(copy, peft_type="IA3")
    with pytest.raises(SettingsError) as refusal:
        plan_for(vision_model, copy, copy, tensor_parallel_size=3)
    assert len(refusal.value.faults) == 3


def test_a_head_that_was_changed_beside_its_adapter_is_refused(text_model, tmp_path):
    Adapted(text_model, tmp_path, target_modules=["lm_head"])
    name = "base_model.model.lm_head.base_layer.weight"
    edit_tensors(tmp_path, lambda old: old | {name: old[name].index_fill(0, torch.tensor(9), 1)})
    with pytest.raises(CheckpointError, match="its copy of lm_head differs"):
        LocalPipeline(plan_for(text_model, tmp_path))


def test_an_untrained_tower_is_reported_and_shares_the_bases_images(vision_model, copy):
    def forget(name, tensor):
        return tensor * ("text_model" in name or "lora_A" in name)

    edit_tensors(copy, lambda old: {name: forget(name, tensor) for name, tensor in old.items()})
    (adapter,) = plan_for(vision_model, copy).target.adapters
    assert adapter.num_in_encoder == 0
    assert "LoRA on 56 modules, of rank 5, and 7 untrained ones" in adapter.describe()


def test_the_digest_follows_the_content_and_a_worker_refuses_another(vision_model, copy):
    plans = [plan_for(vision_model, copy)]
    edit_config(copy, lora_alpha=8)
    plans.append(plan_for(vision_model, copy))
    edit_tensors(copy, lambda old: old | pair(Q))
    plans.append(plan_for(vision_model, copy))
    assert len({plan.target.adapters[0].digest for plan in plans}) == 3
    with pytest.raises(CheckpointError, match="not the adapter that was there at start-up"):
        LocalPipeline(plans[0])


def test_each_node_downloads_and_counts_what_its_workers_apply(
    vision_model, in_decoder, hub, monkeypatch, tmp_path
):
    hub["team/tuned"] = in_decoder.folder
    plan, plain = plan_for(vision_model, "team/tuned"), plan_for(vision_model)
    num_bytes = sum(tensor.nbytes for tensor in load_file(in_decoder.folder / WEIGHTS).values())
    assert plan.weight_bytes(plan.addresses) == plain.weight_bytes(plain.addresses) + num_bytes
    use_cache(monkeypatch, tmp_path)
    plan.fetch_here([ENCODER])
    assert files_in(tmp_path) == set()
    plan.fetch_here(plan.addresses)
    assert files_in(tmp_path) == {WEIGHTS}
    LocalPipeline(plan)


@pytest.mark.parametrize(
    "named",
    [
        "team/base",
        "team/base-unsloth-bnb-4bit",
        f"/home/ada/.cache/huggingface/hub/models--team--base/snapshots/{'1' * 40}",
        f"models--team--base/snapshots/{'1' * 40}",  # which is here too
        "models/base",
    ],
)
def test_an_adapter_as_the_model_finds_its_base(vision_model, copy, hub, named):
    hub["team/base"] = vision_model
    shutil.copytree(vision_model, local := copy.parent / "models" / "base")
    shutil.copytree(vision_model, copy.parent / f"models--team--base/snapshots/{'1' * 40}")
    edit_config(copy, base_model_name_or_path=named, revision="unsloth")
    target = plan_for(copy).target
    assert target.checkpoint.name == (str(local) if named == "models/base" else "team/base")
    assert [adapter.checkpoint.folder for adapter in target.adapters] == [copy]


def test_a_base_that_is_not_here_is_refused_with_the_way_out(copy):
    edit_config(copy, base_model_name_or_path="/data/models/base")
    with pytest.raises(CheckpointError, match=r"/data/models/base.*--lora-modules NAME="):
        plan_for(copy)


def test_a_drafter_trains_on_an_adapter_but_not_on_its_earlier_version(copy, tmp_path, capsys):
    data = write_lines(tmp_path / "data.jsonl", "One", "Two", "Three")
    given = copy, tmp_path / "drafter", data, "--max-tokens", 4, "--epochs", 1
    assert train(*given) == 0 and fact(tmp_path / "drafter", "Adapter") == str(copy)
    edit_config(copy, lora_alpha=8)
    assert train(*given) == 1 and "features from another version" in capsys.readouterr().err
