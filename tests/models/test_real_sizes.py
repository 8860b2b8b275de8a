"""Published configurations on the meta device, from the tensors that transformers would save."""

import json
from collections import Counter

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.backends.select import META
from eyrie.models.decoder import DecoderSlice
from eyrie.models.errors import CheckpointError
from eyrie.models.loading import tensor_files
from eyrie.models.loading.weights import Weights
from tests.kit import published


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("QWEN2_5_VL_7B", 8.3),
        ("QWEN3_VL_8B", 8.8),
        ("MISTRAL_SMALL_3_1", 24.0),
        ("LLAMA_4_SCOUT", 108.6),
    ],
)
def test_each_tensor_is_read_by_exactly_one_worker(tmp_path, monkeypatch, name, billions):
    folder = write_config(tmp_path, getattr(published, name))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    saved = revert_weight_conversion(model, model.state_dict())
    assert round(sum(tensor.numel() for tensor in saved.values()) / 1e9, 1) == billions

    readers, read = Counter(), set()
    entries = {
        name: tensor_files._Entry(
            tensor.shape, tensor.dtype, lambda name=name: read.add(name) or saved[name]
        )
        for name, tensor in saved.items()
    }
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(tensor_files, "_list_safetensors", lambda path: entries)
    plan = PipelinePlan.build(Settings(model=folder, pipeline_parallel_size=4))
    weights = Weights(plan.target.tensors(), META)
    for layers in plan.stages:
        DecoderSlice(weights, plan.target.spec, layers, num_pages=1, page_size=1)
        readers.update(read)
        read.clear()
    plan.vision_model().load_encoder(weights)
    readers.update(read)
    assert readers == dict.fromkeys(saved, 1)
    assert len(plan.stages[-1]) < len(plan.stages[0]), "the head costs the last stage"


def test_a_qwen3_drafter_is_refused_on_qwen2_5_before_any_weights_are_needed(tmp_path):
    model = write_config(tmp_path / "target", published.QWEN2_5_7B)
    drafter = write_config(tmp_path / "drafter", published.QWEN3_8B_EAGLE3)
    both = (
        "width 4096, the target's are 3584; its vocabulary has 151936 tokens, the target's 152064"
    )
    with pytest.raises(CheckpointError, match=both):
        PipelinePlan.build(Settings(model=model, drafter=drafter))
