"""The sizes of the caches on CPUs, for published configurations."""

import json

import pytest

from eyrie.actors.cpu_memory import HostMemory, fit_caches
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from tests.kit import published

GB, GIB = 10**9, 1 << 30
TOKEN_BYTES, ROW_BYTES = 294_912, 65_536  # of Qwen3-VL-8B, in float32
PHOTO_ROWS = 4000 * 3000 // 32**2


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text(json.dumps(published.QWEN3_VL_8B))
    return folder


def fit(model, total, free, own=GB, num_replicas=1, **values):
    settings = Settings(model=str(model), **values)
    plan = PipelinePlan.validate(settings)
    host = HostMemory(tuple(plan.addresses), total, free, own, num_replicas)
    return fit_caches(plan, [host], settings)


def cache_bytes(plan):
    scheduler_config = plan.scheduler_config
    return (
        scheduler_config.num_pages * plan.page_bytes(plan.addresses)
        + scheduler_config.encoder_cache_bytes
    )


def test_qwen3_vls_caches_hold_a_long_request_and_a_phone_photo_in_24_gb(qwen):
    fitted = fit(qwen, 24 * GB, 21 * GB)
    assert fitted.page_bytes(fitted.addresses) == TOKEN_BYTES * fitted.scheduler_config.page_size
    assert fitted.max_model_len >= 32_768
    assert fitted.scheduler_config.encoder_cache_bytes >= PHOTO_ROWS * ROW_BYTES
    assert cache_bytes(fitted) < 15 * GB


def test_the_caches_stop_growing_at_one_whole_request(qwen):
    roomy = fit(qwen, 500 * GB, 480 * GB)
    assert roomy.scheduler_config.max_request_tokens == roomy.target.spec.max_positions
    assert (
        fit(qwen, 500 * GB, 480 * GB, max_model_len=20_000).scheduler_config.max_request_tokens
        == 20_000
    )


def test_a_small_model_stays_small(vision_model):
    fitted = fit(vision_model, 500 * GB, 480 * GB)
    assert fitted.max_model_len == fitted.target.spec.max_positions
    assert cache_bytes(fitted) == pytest.approx(1.25 * GIB, rel=0.01)


@pytest.mark.parametrize("free", [GB // 2, 2 * GB, 5 * GB, 12 * GB])
def test_little_memory_gives_smaller_caches_that_leave_some_of_it(qwen, free):
    fitted = fit(qwen, 24 * GB, free)
    assert free / 4 < cache_bytes(fitted) < free * 2 / 3
    assert fitted.max_model_len > 500


def test_replicas_share_a_node_even_if_the_others_have_not_loaded(qwen):
    fitted = fit(qwen, 100 * GB, 80 * GB, own=18 * GB, num_replicas=3)
    assert 3 * (18 * GB + cache_bytes(fitted)) < 100 * GB


def test_the_fullest_node_decides(qwen):
    settings = Settings(model=str(qwen), pipeline_parallel_size=2)
    plan = PipelinePlan.validate(settings)
    *first, last = plan.addresses
    roomy = HostMemory(tuple(first), 500 * GB, 480 * GB, GB)
    fitted = fit_caches(plan, [roomy, HostMemory((last,), 16 * GB, 8 * GB, GB)], settings)
    assert 4 * GB < fitted.scheduler_config.num_pages * plan.page_bytes([last]) < 8 * GB


def test_flags_override_the_sizes_and_a_context_that_cannot_fit_is_refused(qwen):
    flags = {"kv_cache_memory_bytes": 1600 * TOKEN_BYTES, "encoder_cache_memory_bytes": 123}
    fitted = fit(qwen, 24 * GB, 21 * GB, **flags)
    assert (fitted.max_model_len, fitted.scheduler_config.encoder_cache_bytes) == (1600, 123)
    assert fit(qwen, 24 * GB, 21 * GB, max_model_len=65_536).max_model_len == 65_536
    with pytest.raises(StartupError, match=r"--max-model-len 98304 needs 27\.00 GiB"):
        fit(qwen, 24 * GB, 21 * GB, max_model_len=98_304)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    (folder / "config.json").write_text(json.dumps(published.QWEN3_5_27B))
    return folder


def pages_and_states_bytes(plan):
    config = plan.scheduler_config
    return (
        config.num_pages * plan.page_bytes(plan.addresses),
        config.num_states * plan.state_bytes(plan.addresses),
    )


@pytest.mark.parametrize("flags", [{}, {"kv_cache_memory_bytes": 8 * GB}], ids=str)
def test_recurrent_states_get_half_of_the_cache(hybrid, flags):
    pages, states = pages_and_states_bytes(fit(hybrid, 24 * GB, 21 * GB, drafter="none", **flags))
    assert 0.45 < states / (pages + states) < 0.6
    assert pages + states <= flags.get("kv_cache_memory_bytes", 18 * GB)


def test_states_give_way_to_a_context_that_was_asked_for_and_stop_at_four_for_a_request(hybrid):
    fitted = fit(hybrid, 24 * GB, 21 * GB, drafter="none", max_model_len=120_000)
    assert fitted.max_model_len == 120_000 and sum(pages_and_states_bytes(fitted)) < 18 * GB
    roomy = fit(hybrid, 500 * GB, 480 * GB, drafter="none", max_num_seqs=10)
    assert (roomy.scheduler_config.num_states, roomy.max_model_len) == (40, 262_144)
