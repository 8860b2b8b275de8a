"""The real model and the bundled drafter, in one process."""

import pytest

from eyrie.models.drafters.plan import BUNDLED
from tests.kit.oracle import Oracle
from tests.kit.real import PROMPTS, real_oracle
from tests.kit.rig import Rig, output
from tests.kit.server import PHOTOS
from tests.kit.tiny import shuffle_drafter

pytestmark = pytest.mark.real
DEFAULT = None


@pytest.mark.parametrize("cuts", [[], [15], [10, 20]], ids=["1 stage", "2 stages", "3 stages"])
@pytest.mark.parametrize("drafter", ["none", DEFAULT], ids=["plain", "drafted"])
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


def test_the_bundled_drafter_clears_a_floor_that_shuffled_weights_fail(tmp_path):
    shuffle_drafter(BUNDLED, tmp_path)
    assert mean_acceptance_length(tmp_path) < 1.7 <= mean_acceptance_length(DEFAULT)
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) < 25e6
