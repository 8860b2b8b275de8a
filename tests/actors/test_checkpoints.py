"""The ways in which one model can be stored and named."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.actors.blueprint import Blueprint
from eyrie.cluster.settings import Settings
from eyrie.models import checkpoint
from eyrie.models.errors import CheckpointError
from eyrie.models.tensor_files import TensorFiles
from tests.kit import families, tiny
from tests.kit.eagle import PlainEagle
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig
from tests.kit.tiny import WIDE


def assert_logits_are_transformers(model, *parts):
    rig = Rig(model, cuts=[5])
    answer = rig.answer(*parts, ignore_eos=True, max_tokens=4)
    assert_same(torch.cat(rig.logits), oracle_for(model).forward(parts, answer[:-1])[0][-4:])


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}}),
        ("llama", {"sliding_window": 3}),
        ("llama4_text", {"attention_bias": True, "attn_temperature_tuning": False}),
        ("llama4_text", {"use_qk_norm": True, "rope_parameters": families.MINISTRAL3_ROTARY}),
        ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": False}),
        ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2} | families.LATE_WINDOW),
    ],
    ids=str,
)
def test_options_of_text_models(tmp_path, family, variant):
    assert_logits_are_transformers(families.TEXT[family](tmp_path, **variant), "Once upon a time")


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("mistral3", {"save_original_format": False}),
        (
            "mistral3",
            {"text": {"model_type": "ministral3", "rope_parameters": families.MINISTRAL3_ROTARY}},
        ),
        ("qwen2_5_vl", {"save_original_format": False}),
        ("qwen2_5_vl", {"tied": True}),
        ("qwen3_vl", {"tied": True, "max_shard_size": "50KB"}),
        ("qwen3_vl_moe", {"save_original_format": False}),
    ],
    ids=str,
)
def test_options_of_vision_models(tmp_path, family, variant):
    assert_logits_are_transformers(families.VISION[family](tmp_path, **variant), WIDE, "?")


def test_experts_stacked_either_way_round(model_of, tmp_path):
    shutil.copytree(model_of("qwen3_vl_moe"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    turned = {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
    save_file(tensors | turned, tmp_path / "model.safetensors", {"format": "pt"})
    assert_logits_are_transformers(tmp_path, WIDE, "?")


def test_a_stored_head_is_used_although_the_config_says_tied(model_of, tmp_path):
    shutil.copytree(model_of("mistral3"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_logits_are_transformers(tmp_path, WIDE, "?")


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"fc.weight": Touches()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is damaged"):
        TensorFiles([tmp_path / "pytorch_model.bin"])
    assert not (tmp_path / "touched").exists()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Maps names to folders. Downloads land in `tmp_path / name`."""
    repositories = {}

    def download(name, revision, allow_patterns, ignore_patterns):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for file in repositories[name].iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, tmp_path / name)
        return tmp_path / name

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    return repositories


@pytest.mark.parametrize("kind", ["pickled", "mistral"])
def test_one_copy_of_the_weights_is_fetched_by_hub_name(hub, model_of, drafter, tmp_path, kind):
    hub["a/target"] = shutil.copytree(model_of("mistral3"), tmp_path / "target")
    for other in "consolidated.safetensors", "pytorch_model.bin":
        (hub["a/target"] / other).write_text("the same weights again")
    hub["a/drafter"] = (
        tiny.flatten_drafter(drafter, tmp_path, pickled=True)
        if kind == "pickled"
        else PlainEagle("mistral").write_as_mistral_does(tmp_path)
    )
    blueprint = Blueprint.draw(Settings(model="a/target", drafter="a/drafter"))
    assert blueprint.drafter.boundaries == ((2, 4, 5) if kind == "pickled" else (8,))
    fetched = {file.name for file in blueprint.target.checkpoint.folder.iterdir()}
    assert fetched.isdisjoint({"consolidated.safetensors", "pytorch_model.bin"})


def naming(verifier):
    method = {"speculative_tokens": 2}
    config = {"proposal_methods": [method], "verifier": {"name_or_path": verifier}}
    return {"speculators_config": config}


def test_a_speculators_checkpoint_as_the_model_serves_its_verifier(hub, model_of, tmp_path):
    hub["a/target"] = model_of("qwen3")
    hub["a/drafter"] = tiny.write_drafter(tmp_path / "drafter", **naming("a/target"))
    blueprint = Blueprint.draw(Settings(model="a/drafter"))
    assert (blueprint.target.checkpoint.name, blueprint.drafter.name) == ("a/target", "a/drafter")
    assert blueprint.limits.num_speculative_tokens == 2
    assert Blueprint.draw(Settings(model="a/drafter", drafter="none")).drafter is None


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        (None, "it is a drafter; name its target"),
        ("/no/such/folder", "is a drafter for another model: cannot load '/no/such/folder'"),
    ],
)
def test_a_speculators_checkpoint_whose_verifier_is_not_there(tmp_path, verifier, cause):
    with pytest.raises(CheckpointError, match=cause):
        Blueprint.draw(Settings(model=str(tiny.write_drafter(tmp_path, **naming(verifier)))))
