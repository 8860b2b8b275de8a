"""An encoder's share of a GPU, and the image that it warms up with."""

import json
from dataclasses import replace

import pytest

from eyrie.actors.encoder import EncoderWorker
from eyrie.actors.gpu_caches import fit_encoders
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.gpu_memory import GpuMemory
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import ENCODER
from eyrie.models.backends.select import select_backend
from eyrie.models.families.qwen3_vl import Qwen3VL
from eyrie.models.footprint import Footprint
from tests.kit import published
from tests.kit.rig import make_plan
from tests.kit.tiny import WIDTH

MIB, GIB = 1 << 20, 1 << 30
L4, H100, CONTEXTS = 22_563 * MIB, 79 * GIB, 600 * MIB
TOWER_WEIGHTS, DECODER_WEIGHTS = 576_000_000, 8_190_000_000  # of Qwen3-VL-8B
PROCESSOR_LIMIT = 16_384


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text(json.dumps(published.QWEN3_VL_8B))
    return folder


def fit(model, total_bytes, num_stages=1, **values):
    """Returns the embeddings of the largest image, and the size of the encoder cache."""
    settings = Settings(model=str(model), pipeline_parallel_size=num_stages, **values)
    plan = PipelinePlan.validate(settings, num_gpus=num_stages)
    counts = dict.fromkeys(plan.addresses, DECODER_WEIGHTS // num_stages) | {ENCODER: TOWER_WEIGHTS}
    footprints = {address: Footprint(frozenset(), 2 * n, n) for address, n in counts.items()}
    gpus = [GpuMemory(workers, total_bytes, CONTEXTS) for workers in plan.gpus]
    plan = fit_encoders(replace(plan, footprints=footprints), gpus, settings)
    return plan.max_image_embeddings(plan.vision_model()), plan.scheduler_config.encoder_cache_bytes


@pytest.mark.parametrize(("num_stages", "documented"), [(1, 3_000), (2, 10_800)])
def test_qwen3_vls_images_shrink_to_fit_beside_its_weights_on_l4s(qwen, num_stages, documented):
    num_embeddings, cache_bytes = fit(qwen, L4, num_stages)
    assert num_embeddings == pytest.approx(documented, rel=0.01)
    assert cache_bytes < GIB


def test_a_large_gpu_takes_whatever_the_processor_allows(qwen):
    num_embeddings, cache_bytes = fit(qwen, H100)
    assert num_embeddings >= PROCESSOR_LIMIT
    assert cache_bytes == GIB


def test_a_cache_size_that_the_user_gave_does_not_let_encoding_outgrow_the_gpu(qwen):
    assert fit(qwen, L4, encoder_cache_memory_bytes=512 * MIB) == (fit(qwen, L4)[0], 512 * MIB)


def test_a_kv_cache_that_takes_all_the_rest_leaves_images_a_useful_size(qwen):
    embedding_bytes = 4 * 4096 * 2  # with three deepstack layers, in bfloat16
    cache_bytes = GIB // 12
    expected = cache_bytes // embedding_bytes, cache_bytes
    assert fit(qwen, H100, kv_cache_memory_bytes=62 * GIB) == expected


@pytest.mark.parametrize(
    ("limits", "side"),
    [
        ({}, 20),
        ({"max_model_len": 110}, 10),
        ({"encoder_cache_bytes": 55 * 4 * WIDTH * 4}, 7),  # with three deepstack layers, in float32
        ({"max_encodable_embeddings": 30}, 5),
    ],
)
def test_the_warm_up_encodes_the_largest_image_that_can_come(model_of, monkeypatch, limits, side):
    counts = []
    monkeypatch.setattr(Qwen3VL, "after_full_embeddings", lambda _, rows: counts.append(len(rows)))
    changes = {"max_model_len": 1000, "image_settings": {"max_pixels": 410 * 8**2}} | limits
    plan, _ = make_plan(model_of("qwen3_vl"), gpus=((ENCODER,),), **changes)
    EncoderWorker(plan, select_backend(plan.device_config), send=None, defer=None)
    assert counts == [side**2]
