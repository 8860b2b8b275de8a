"""Large 3, Small 4 and their drafters at their published sizes, on the meta device."""

import json
import math
from collections import Counter

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.backends.select import META
from eyrie.models.decoder import DecoderSlice
from eyrie.models.loading import tensor_files
from tests.kit import mistral_published as published


def _is_used(name):
    """Activations are not rounded, so their scales have no use."""
    return not name.endswith("qscale_act")


@pytest.mark.parametrize(
    ("target", "drafter", "billions"),
    [
        pytest.param(published.LARGE_3, published.LARGE_3_EAGLE, 674, marks=pytest.mark.slow),
        (published.SMALL_4, published.SMALL_4_EAGLE, 119),
        pytest.param(published.LARGE_3_BF16, published.LARGE_3_EAGLE, 674, marks=pytest.mark.slow),
    ],
    ids=["Large 3", "Small 4", "Large 3 in bfloat16"],
)
def test_each_tensor_is_read_by_exactly_one_worker(
    tmp_path, monkeypatch, caplog, target, drafter, billions
):
    read, listings, expected = set(), {}, {}

    def entry(key, shape, dtype):
        def load():
            read.add(key)
            return torch.empty(shape, dtype=dtype, device="meta")

        return tensor_files._Entry(shape, dtype, load)

    for role, params in ("target", target), ("drafter", drafter):
        (tmp_path / role).mkdir()
        (tmp_path / role / "params.json").write_text(json.dumps(params))
        (tmp_path / role / "consolidated.safetensors").touch()
        tensors = published.stored_tensors(params)
        listings[role] = {name: entry((role, name), *each) for name, each in tensors.items()}
        expected |= {(role, name): 1 for name in tensors if _is_used(name)}
    monkeypatch.setattr(tensor_files, "_list_safetensors", lambda path: listings[path.parent.name])
    assert round(sum(math.prod(e.shape) for e in listings["target"].values()) / 1e9) == billions

    folders = {"model": str(tmp_path / "target"), "drafter": str(tmp_path / "drafter")}
    plan = PipelinePlan.build(Settings(**folders, pipeline_parallel_size=4))
    readers, weights = Counter(), plan.target.weights(META)
    read.clear()
    for layers in plan.stages:
        DecoderSlice(weights, plan.target.spec, layers, num_pages=1, page_size=1)
        readers.update(read)
        read.clear()
    plan.vision_model().load_encoder(weights)
    readers.update(read)
    read.clear()
    plan.drafter.load(META, num_pages=1, page_size=1)
    borrowed = {name for role, name in read if role == "target"}
    readers.update(key for key in read if key[0] == "drafter")
    assert {key: count for key, count in readers.items() if _is_used(key[1])} == expected
    assert borrowed == {"tok_embeddings.weight", "norm.weight", "output.weight"}
    assert "no use for" not in caplog.text
