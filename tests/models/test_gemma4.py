"""What Gemma 4 has beyond the checks of every family."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.families.gemma4_layers import Gemma4Layer
from eyrie.models.media.decode import decode_image
from tests.kit.gemma4 import LARGE, write_gemma4
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, admit, make_plan, output
from tests.kit.tiny import BOS, WIDE


def edited(model, folder, config=None, text=None, tensors=lambda stored: stored):
    """A copy with changes to its config, to the text model's config and to its tensors."""
    shutil.copytree(model, folder)
    raw = json.loads((folder / "config.json").read_text()) | (config or {})
    raw.get("text_config", raw).update(text or {})
    (folder / "config.json").write_text(json.dumps(raw))
    save_file(tensors(load_file(model / "model.safetensors")), folder / "model.safetensors")
    return folder


def assert_logits_are_those_of(original, model, *parts, **changes):
    rig = Rig(model, **changes)
    answer = rig.answer(*parts, max_tokens=3, ignore_eos=True)
    assert_same(torch.cat(rig.logits), oracle_for(original).forward(parts, answer[:-1])[0][-3:])
    return rig


@pytest.mark.parametrize("images", ["vision", None])
def test_a_dense_tied_model_whose_images_are_bidirectional_or_causal(tmp_path, images):
    model = write_gemma4(tmp_path, is_tied=True, **LARGE | {"use_bidirectional_attention": images})
    rig = assert_logits_are_those_of(model, model, WIDE, "?", cuts=[1], max_num_batched_tokens=32)
    assert bool(rig.scheduler.config.whole_image_tokens) == bool(images)


def test_a_checkpoint_without_its_tower_and_with_experts_under_moe(model_of, tmp_path):
    def text_only(stored):
        return {n.replace(".experts.", ".moe."): t for n, t in stored.items() if "vision" not in n}

    model = edited(
        model_of("gemma4"), tmp_path / "copy", {"vision_config": None}, tensors=text_only
    )
    rig = assert_logits_are_those_of(model_of("gemma4"), model, "Hello")
    assert rig.plan.target.vision is None


def test_stages_keep_the_layers_that_share_kv_together(model_of):
    def stages(**settings):
        return PipelinePlan.validate(
            Settings(model=str(model_of("gemma4_text")), **settings)
        ).stages

    assert stages(pipeline_parallel_size=6)[-1] == stages(stage_layers=[5, 4])[-1] == range(5, 9)
    with pytest.raises(StartupError, match=r"is 7, but layers 5 to 8 .* at most 6 stages"):
        stages(pipeline_parallel_size=7)
    with pytest.raises(StartupError, match=r"stage 3 layers, but layers 5 to 8 .* 4 or more"):
        stages(stage_layers=[6, 3])


def test_layers_that_store_no_kv_skip_the_tokens_that_need_no_logits(model_of, monkeypatch):
    model, counts, call = model_of("gemma4_text"), Counter(), Gemma4Layer.__call__

    def counting(layer, hidden, context):
        counts[layer.number] += len(hidden)
        return call(layer, hidden, context)

    monkeypatch.setattr(Gemma4Layer, "__call__", counting)
    rig = Rig(model, "none", [5], max_num_batched_tokens=13, enable_prefix_caching=False)
    prompts = ["Hi", "Once upon a time, far away", "Hello there"]
    requests = [rig.add(prompt, max_tokens=16) for prompt in prompts]
    rig.run()
    for prompt, request in zip(prompts, requests, strict=True):
        oracle_for(model).assert_greedy((prompt,), 16, output(request))
    assert counts[6] == sum(len(request.token_ids) - 1 for request in requests)
    assert counts[7] == counts[8] == sum(len(output(request)) for request in requests)

    rig.outputs.clear()
    request = rig.add(prompts[1], max_tokens=1)
    request.num_prompt_logprobs = 0
    rig.run()
    logprobs = oracle_for(model).forward(prompts[1:2])[0][:-1].log_softmax(-1)
    expected = logprobs[range(len(logprobs)), request.token_ids[1:-1]]
    assert_same(torch.tensor([top[0][1] for _, top in rig.outputs[-1].prompt_logprobs]), expected)


def test_a_prompt_begins_with_one_bos_although_the_tokenizer_adds_none(model_of):
    plan, input_processor = make_plan(model_of("gemma4_text"))
    encode = input_processor.prompts.encode_text
    bare = encode("Hi", add_special_tokens=False)
    assert BOS not in bare
    assert encode("Hi") == encode("<s>Hi") == encode("<s><s>Hi") == [BOS, *bare]
    settings = Settings(
        model=plan.target.checkpoint.name, chat_template="{{ messages[0].content }}"
    )
    assert admit(InputProcessor(settings, plan), "Hi").token_ids == [BOS, *bare]


def test_a_tower_whose_bias_is_past_the_range_of_float16(model_of, tmp_path):
    def with_large_bias(stored):
        stored["model.vision_tower.std_bias"][0] = 1e5
        stored["model.vision_tower.std_scale"][0] = 1e-5
        return stored

    plan, _ = make_plan(edited(model_of("gemma4"), tmp_path / "copy", tensors=with_large_bias))
    embeddings = []
    for device_config in map(DeviceConfig.on_cpu, ("float16", "float32")):
        vision = plan.vision_model()
        vision.load_encoder(plan.target.weights(select_backend(device_config)))
        inputs = vision.preprocess(decode_image(WIDE, 0), {})
        embeddings.append(vision.encode(inputs.to(dtype=device_config.dtype)).float())
    torch.testing.assert_close(*embeddings, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_soft_tokens": 100}, r"must be one of \(70, 140, 280, 560, 1120\)"),
        ({"pooling_kernel_size": 1}, "pooling_kernel_size must be 2"),
        ({"do_resize": False}, "do_resize must be True; size an image with max_soft_tokens"),
    ],
)
def test_image_settings_that_the_tower_cannot_take_are_refused(model_of, settings, reason):
    plan, input_processor = make_plan(model_of("gemma4"), image_settings=settings)
    with pytest.raises(StartupError, match=reason):
        InputProcessor(input_processor.settings, plan)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ({"use_bidirectional_attention": "all"}, "cannot generate text"),
        ({"hidden_activation": "silu"}, "activation 'silu'"),
        ({"num_kv_shared_layers": 9}, "can only be a drafter"),
        ({"vocab_size_per_layer_input": 300}, "is 300, but the vocabulary has 304"),
    ],
)
def test_configs_that_cannot_be_served_are_refused(model_of, tmp_path, text, reason):
    with pytest.raises(CheckpointError, match=reason):
        make_plan(edited(model_of("gemma4_text"), tmp_path / "copy", text=text))
