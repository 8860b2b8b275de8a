"""The real model and the bundled drafter, in one process."""

import shutil

import pytest
import torch

from eyrie.cluster.settings import DEFAULT_MODEL, ONE_TILE
from eyrie.models.drafters.plan import BUNDLED
from eyrie.models.loading.checkpoint import Checkpoint
from tests.kit.marks import slow
from tests.kit.oracle import Oracle
from tests.kit.quality import complete, completion_logprobs, divergence
from tests.kit.quantized import FORMATS, formats, write_quantized
from tests.kit.real import CAT, PROMPTS, ROCKET, real_oracle
from tests.kit.rig import Rig, output
from tests.kit.server import PHOTOS
from tests.kit.tiny import shuffle_drafter

pytestmark = pytest.mark.real
DEFAULT = None
ACCEPTANCE_FLOOR = 1.7


@pytest.mark.parametrize(
    ("cuts", "drafter"),
    [
        ([], "none"),
        ([10, 20], DEFAULT),
        slow([], DEFAULT),
        slow([15], "none"),
        slow([15], DEFAULT),  # the shared cluster, of two stages, is held to the same text
        slow([10, 20], "none"),
    ],
    ids=str,
)
def test_greedy_text_is_transformers_cold_and_cached(cuts, drafter):
    rig = Rig(DEFAULT, drafter, cuts, max_num_batched_tokens=100)
    for is_cached in False, True:
        requests = [rig.add(*parts, max_tokens=32) for parts in PROMPTS]
        rig.run()
        for parts, request in zip(PROMPTS, requests, strict=True):
            real_oracle().assert_greedy(parts, 32, output(request))
            assert (request.num_cached_tokens > 0) == is_cached
    assert (rig.stats.accepted_tokens > 0) == (drafter is DEFAULT)


@pytest.mark.slow
def test_smolvlm2_with_its_own_tiling_and_another_models_drafter():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    rig, oracle = Rig(name, BUNDLED, [19], num_pages=1024), Oracle(name)
    for parts in PROMPTS[:2]:
        oracle.assert_greedy(parts, 32, rig.answer(*parts, max_tokens=32))
    assert rig.stats.accepted_tokens > 0


def mean_acceptance_length(drafter):
    rig = Rig(DEFAULT, drafter, prompt_lookup=False)
    for name in "astronaut", "coffee", "horse":
        photo = (PHOTOS / f"{name}.jpg").read_bytes()
        rig.add(photo, "Describe this image in detail.", max_tokens=64)
    rig.run()
    return (rig.stats.generation_tokens - 3) / rig.stats.decode_steps


def test_the_bundled_drafter_clears_a_floor():
    assert mean_acceptance_length(DEFAULT) >= ACCEPTANCE_FLOOR
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) < 25e6


@pytest.mark.slow
def test_shuffled_weights_fail_that_floor(tmp_path):
    shuffle_drafter(BUNDLED, tmp_path)
    assert mean_acceptance_length(tmp_path) < ACCEPTANCE_FLOOR


@pytest.mark.slow
def test_int8_stays_within_its_divergence():
    requests = complete(
        [(CAT, "Describe this image in detail."), (ROCKET, "What is going on?")], 64
    )
    logprobs = (completion_logprobs(requests, quantization=name) for name in (None, "int8"))
    assert 0 < divergence(*logprobs)[0] <= 0.004


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_quantised_format_equals_its_dequantised_self(tmp_path, name):
    format, source = (
        formats(group_size=64, block=(128, 128))[name],
        Checkpoint.find(DEFAULT_MODEL).folder,
    )
    quantized, dequantized = write_quantized(source, tmp_path, format)
    (request,) = requests = complete([(CAT, "What is this?")], 8)
    expected, _ = Oracle(dequantized, **ONE_TILE).forward(
        (CAT, "What is this?"), output(request)[:-1]
    )
    actual = completion_logprobs(requests, model=str(quantized))
    torch.testing.assert_close(actual, expected[-len(actual) :].log_softmax(-1), atol=2e-3, rtol=0)
    shutil.rmtree(tmp_path)  # a gigabyte
