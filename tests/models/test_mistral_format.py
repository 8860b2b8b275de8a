"""Mistral's own repositories start as published, and answer as transformers' model does."""

import json
import shutil

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models.drafters.chain import MultimodalEagleDrafter
from eyrie.models.errors import CheckpointError
from tests.kit import tiny
from tests.kit.eagle import PlainEagle
from tests.kit.edits import edit_json
from tests.kit.mistral_models import LATENT, SHAPES, MistralOracle
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import TALL, WIDE

# The last image is shrunk, to a height that Mistral rounds up past a patch and transformers down.
IMAGES = ("A", WIDE, TALL, "?", tiny.image(4, (100, 42)))


def assert_answers_as(oracle, folder=None):
    parts = IMAGES if hasattr(oracle.model.config, "vision_config") else ("Once upon", "a time")
    rig = Rig(folder or oracle.folder, "none", [2, 5], max_num_batched_tokens=19)
    request = rig.add(*parts, max_tokens=8, ignore_eos=True)
    assert request.token_ids == oracle.inputs(*parts).input_ids[0].tolist()
    rig.run()
    assert_same(torch.cat(rig.logits), oracle.forward(parts, output(request)[:-1])[0][-8:])


@pytest.mark.parametrize(
    ("shape", "saving"),
    [
        *((shape, {}) for shape in SHAPES),
        (
            "Ministral 3",
            {"quantization": "fp8 by tensor", "changes": {"tie_word_embeddings": True}},
        ),
        ("Small 4", {"quantization": "fp8 by tensor", "num_shards": 3}),
        ("Large 3", {"quantization": "FP8_BLOCK", "num_shards": 5}),
        ("Large 3", {"quantization": "NVFP4", "num_shards": 2}),
    ],
    ids=str,
)
def test_logits_equal_transformers_and_nothing_is_written(tmp_path, shape, saving):
    oracle = MistralOracle(tmp_path, shape, **saving)
    files = set(tmp_path.rglob("*"))
    assert_answers_as(oracle)
    assert set(tmp_path.rglob("*")) == files


def test_of_both_formats_only_transformers_weights_are_downloaded(hub, tmp_path):
    """Small 3.2 has no tokenizer.json, processor config or chat template."""
    oracle = MistralOracle(tmp_path, "Small 3.2")
    oracle.model.save_pretrained(tmp_path)
    hub["a/both"] = tmp_path
    assert_answers_as(oracle, "a/both")
    assert hub.downloads == ["model.safetensors"]


def test_a_config_json_and_an_index_without_their_weights_are_passed_over(hub, tmp_path):
    oracle = MistralOracle(tmp_path, "Pixtral")
    oracle.model.save_pretrained(tmp_path, max_shard_size="200KB")
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    hub["a/native"] = tmp_path
    assert_answers_as(oracle, "a/native")
    assert hub.downloads == ["consolidated.safetensors"]


@pytest.mark.parametrize(
    ("shape", "converted"),
    [("Ministral 3", {}), ("Devstral 2", {"mscale": 1.0, "mscale_all_dim": 1.0})],
)
def test_params_json_decides_the_attention_scale(tmp_path, shape, converted):
    oracle = MistralOracle(tmp_path, shape)
    oracle.model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.get("text_config", config)["rope_parameters"]
    rope.pop("attention_factor", None)
    rope.update(converted)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_answers_as(oracle)


def test_a_fine_tune_keeps_its_own_tokenizer_beside_a_stale_tekken(model_of, tmp_path):
    shutil.copytree(model_of("mistral"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tekken.json").write_text("not read")
    expected = oracle_for(model_of("mistral")).inputs("Hi").input_ids[0].tolist()
    assert Rig(tmp_path).add("Hi").token_ids == expected


@pytest.mark.parametrize(
    ("section", "changes", "cause"),
    [
        (None, {"dim": None}, "in params.json, dim: Input should be a valid integer"),
        (None, {"dsa": {"index_topk": 8}}, "sparse attention"),
        (None, {"kv_lora_rank": None}, "experts without latent attention"),
        (None, {"quantization": {"qformat_weight": "int3"}}, "quantised with int3"),
        ("moe", {"route_every_n": 2}, "moe.route_every_n: Input should be 1"),
        ("yarn", {"apply_scale": True}, "apply_scale must be false"),
        ("llama_4_scaling", {"original_max_position_embeddings": 9}, "position 9 and yarn at 8"),
        ("vision_encoder", {"mm_projector_id": ""}, "both patch_merge and"),
    ],
)
def test_params_that_would_be_run_wrongly_are_refused(large_3, tmp_path, section, changes, cause):
    shutil.copy(large_3.folder / "params.json", tmp_path)
    edit_json(tmp_path / "params.json", section, **changes)
    with pytest.raises(CheckpointError, match=f"{tmp_path}: .*{cause}"):
        PipelinePlan.build(Settings(model=str(tmp_path)))


def test_a_missing_or_unknown_tokenizer_is_named(large_3, tmp_path):
    def start():
        settings = Settings(model=str(tmp_path))
        InputProcessor(settings, PipelinePlan.build(settings))

    shutil.copytree(large_3.folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tekken.json", "config", version="v99")
    with pytest.raises(StartupError, match="has version 'v99'; supported: v3, v7"):
        start()
    (tmp_path / "tekken.json").unlink()
    with pytest.raises(StartupError, match=r"has no .* nor tekken\.json"):
        start()


@pytest.fixture(scope="module")
def large_3(tmp_path_factory):
    return MistralOracle(tmp_path_factory.mktemp("large_3"), "Large 3")


@pytest.mark.parametrize("quantization", [None, "fp8 by tensor"])
@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("mistral4", LATENT | {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
        ("mistral4", LATENT | {"first_k_dense_replace": 2}),
        ("ministral3", {}),
    ],
    ids=["Large 3's", "Small 4's", "without latent attention"],
)
def test_draft_logits_at_every_depth_with_images(
    large_3, tmp_path, caplog, model_type, layers, quantization
):
    eagle, answer = PlainEagle(model_type, **layers), large_3.greedy(IMAGES, 16)[0]
    rig = Rig(large_3.folder, eagle.write_as_mistral_does(tmp_path, quantization), [3])
    assert rig.plan.drafter.drafter_config.drafter is MultimodalEagleDrafter
    request = rig.add(*IMAGES, max_tokens=30)
    while not rig.draft_logits:
        rig.step()
    blind = eagle.draft(large_3, IMAGES, answer[:1], 3, sees_images=False)
    assert not torch.allclose(torch.cat(rig.draft_logits), blind, atol=0.01)
    for num_right in 3, 0, 2, 1:
        done = len(output(request))
        expected = eagle.draft(large_3, IMAGES, answer[:done], 3, sees_images=True)
        assert_same(torch.cat(rig.draft_logits[-3:]), expected)
        request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done : done + 3])]
        rig.step()
        assert output(request) == answer[: done + num_right + 1]
    assert "no use for" not in caplog.text
