"""The ways in which one model can be stored and named."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.errors import CheckpointError
from eyrie.models.loading.tensor_files import list_file
from tests.kit import families, tiny
from tests.kit.eagle import PlainEagle
from tests.kit.edits import edit_json
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig
from tests.kit.tiny import WIDE
from tests.kit.training import CALLING_TEMPLATE


def assert_logits_are_transformers(model, *parts):
    rig = Rig(model, cuts=[5])
    answer = rig.answer(*parts, ignore_eos=True, max_tokens=4)
    assert_same(torch.cat(rig.logits), oracle_for(model).forward(parts, answer[:-1])[0][-4:])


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
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_logits_are_transformers(tmp_path, WIDE, "?")


@pytest.mark.parametrize("family", ["llama4", "llama4_text", "mistral3"])
def test_config_values_of_the_types_that_earlier_releases_wrote(model_of, tmp_path, family):
    def logits(model):
        rig = Rig(model)
        rig.answer(*parts, max_tokens=2)
        return torch.cat(rig.logits)

    is_vision = family in families.VISION
    parts = [WIDE] * is_vision + ["Once upon a time"]
    changes = {"use_cache": None, "initializer_range": 1, "hidden_size": float(tiny.WIDTH)}
    if family != "mistral3":
        changes |= {"attn_temperature_tuning": 4, "router_jitter_noise": 0}
    shutil.copytree(model_of(family), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", "text_config" if is_vision else None, **changes)
    assert torch.equal(logits(tmp_path), logits(model_of(family)))


def test_an_adapter_is_never_passed_over_in_silence(text_model, tmp_path):
    def target(folder):
        return PipelinePlan.build(Settings(model=str(folder))).target

    assert target(text_model).adapter_notice is None
    shutil.copytree(text_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert target(tmp_path).adapter_notice.startswith(f"The adapter in {tmp_path} is not applied")
    for name in "model.safetensors", "config.json":
        (tmp_path / name).unlink()
        with pytest.raises(CheckpointError, match=r"cannot serve the adapter .*peft_type is None"):
            target(tmp_path)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"fc.weight": Touches()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is damaged"):
        list_file(tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "touched").exists()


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
    plan = PipelinePlan.build(Settings(model="a/target", drafter="a/drafter"))
    assert plan.drafter.aux_layer_ids == ((2, 4, 5) if kind == "pickled" else (8,))
    plan.fetch_here(plan.addresses)
    own = "pytorch_model.bin" if kind == "pickled" else "consolidated.safetensors"
    assert [name for name in hub.downloads if not name.startswith("model-0")] == [own]


def test_a_hub_model_has_the_named_templates_of_a_local_copy(hub, text_model, tmp_path):
    local = hub["a/templates"] = shutil.copytree(text_model, tmp_path / "local")
    files = {
        "additional_chat_templates/tool_use.jinja": CALLING_TEMPLATE,
        "onnx/config.json": "{}",
    }
    for name, text in files.items():
        (local / name).parent.mkdir()
        (local / name).write_text(text)
    tools = [{"type": "function", "function": {"name": "look"}}]
    ours, theirs = (Rig(model).add("Hi", tools=tools).token_ids for model in (local, "a/templates"))
    assert ours == theirs
    assert tiny.tokenizer().decode(theirs) == "[look]u:Hia:"
    assert not any("onnx" in asked.path for asked in hub.asked)


def naming(verifier):
    method = {"speculative_tokens": 2}
    config = {"proposal_methods": [method], "verifier": {"name_or_path": verifier}}
    return {"speculators_config": config}


def test_a_speculators_checkpoint_as_the_model_serves_its_verifier(hub, model_of, tmp_path):
    hub["a/target"] = model_of("qwen3")
    hub["a/drafter"] = tiny.write_drafter(tmp_path / "drafter", **naming("a/target"))
    plan = PipelinePlan.build(Settings(model="a/drafter"))
    assert (plan.target.checkpoint.name, plan.drafter.name) == ("a/target", "a/drafter")
    assert plan.drafter.num_speculative_tokens == 2
    assert PipelinePlan.build(Settings(model="a/drafter", drafter="none")).drafter is None


@pytest.mark.parametrize(
    ("verifier", "cause"),
    [
        (None, "it is a drafter; name its target"),
        ("/no/such/folder", "is a drafter for another model: cannot load '/no/such/folder'"),
    ],
)
def test_a_speculators_checkpoint_whose_verifier_is_not_there(tmp_path, verifier, cause):
    with pytest.raises(CheckpointError, match=cause):
        PipelinePlan.build(Settings(model=str(tiny.write_drafter(tmp_path, **naming(verifier)))))
