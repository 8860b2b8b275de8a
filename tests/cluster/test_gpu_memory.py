"""Who shares a GPU, how their tensors travel, and what memory that leaves."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyrie.cluster.endpoints import Location, plan_links
from eyrie.cluster.errors import StartupError
from eyrie.cluster.gpu_memory import GpuMemory, check_weights_fit, count_pages
from eyrie.cluster.placement import assign_devices
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, ENCODER, FIRST_STAGE, Address

GIB = 2**30
GPU = GpuMemory((ENCODER, FIRST_STAGE), total_bytes=80 * GIB, used_bytes=20 * GIB)


def pipeline(num_stages, has_encoder=True, has_drafter=True):
    stages = [Address("stage", rank) for rank in range(num_stages)]
    return [ENCODER] * has_encoder + stages + [DRAFTER] * has_drafter


@pytest.mark.parametrize(
    ("num_stages", "num_gpus", "expected"),
    [
        (2, 1, "encoder stage-0 stage-1 drafter"),
        (1, 2, "stage-0 | encoder drafter"),
        (2, 2, "encoder stage-0 | stage-1 drafter"),
        (4, 2, "encoder stage-0 stage-1 | stage-2 stage-3 drafter"),
        (2, 3, "stage-0 | stage-1 | encoder drafter"),
        (2, 4, "encoder | stage-0 | stage-1 | drafter"),
        (1, 8, "encoder | stage-0 | drafter"),
    ],
)
def test_layouts(num_stages, num_gpus, expected):
    gpus = assign_devices(pipeline(num_stages), num_gpus)
    assert " | ".join(" ".join(map(str, gpu)) for gpu in gpus) == expected


@given(st.integers(1, 9), st.booleans(), st.booleans(), st.integers(1, 12))
def test_every_worker_has_one_gpu_and_no_gpu_is_empty(stages, encoder, drafter, num_gpus):
    addresses = pipeline(stages, encoder, drafter)
    gpus = assign_devices(addresses, num_gpus)
    assert sorted(address for gpu in gpus for address in gpu) == sorted(addresses)
    assert len(gpus) == min(num_gpus, len(addresses))
    assert all(gpus)


@pytest.mark.parametrize(
    ("gpus", "choice", "expected"),
    [
        (["0", "0", "1", "1"], "auto", ["cuda-ipc", "nccl", "nccl"]),
        (["0", "0", "1", "1"], "distributed", ["cuda-ipc", "nccl", "nccl"]),
        (["0", "0", "1", "1"], "socket", ["socket"] * 3),
        ([None] * 4, "auto", ["socket"] * 3),
        ([None] * 4, "distributed", ["gloo"] * 3),
    ],
)
def test_transports_follow_from_where_workers_are(gpus, choice, expected):
    locations = [Location(node, gpu=gpu) for node, gpu in zip("aaab", gpus, strict=True)]
    links = plan_links(dict(zip(pipeline(2), locations, strict=True)), choice)
    assert [link.transport for link in links] == expected
    assert str(links[1]) == "stage-0 to stage-1"


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, 50), ({"gpu_memory_utilization": 0.5}, 18), ({"kv_cache_memory_bytes": 58 * GIB}, 58)],
)
def test_the_pool_is_what_the_budget_leaves(values, expected):
    assert count_pages(GPU, GIB, 2 * GIB, 1, Settings(**values)) == expected


@pytest.mark.parametrize(
    ("values", "page_bytes", "cause"),
    [
        (
            {"gpu_memory_utilization": 0.3},
            GIB,
            "the 80.00 GiB GPU of encoder, stage-0 is too small: --gpu-memory-utilization 0.3 "
            "allows 24.00 GiB; weights, working memory and other programs take 20.00 GiB, and the "
            "encoder cache 2.00 GiB; and one request's KV needs 3.00 GiB",
        ),
        ({"gpu_memory_utilization": 0.26}, 0, "allows 20.80 GiB"),
        ({"kv_cache_memory_bytes": 59 * GIB}, GIB, f"has room for {58 * GIB}"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(values, page_bytes, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        count_pages(GPU, page_bytes, 2 * GIB, 3, Settings(**values))


def test_weights_that_cannot_fit_are_refused():
    check_weights_fit(GPU, 52 * GIB, 200 * GIB, Settings())
    cause = "53.00 GiB of weights, of the model's 200.00 GiB: 72.00 GiB may be used"
    with pytest.raises(StartupError, match=re.escape(cause)):
        check_weights_fit(GPU, 53 * GIB, 200 * GIB, Settings())
