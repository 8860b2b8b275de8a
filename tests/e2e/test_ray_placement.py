"""Placement on a Ray cluster that declares GPUs which it does not have. One run serves all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kit.declared_gpus import FREE_BYTES
from tests.kit.quiet import watched_environment
from tests.kit.rig import chat
from tests.kit.tiny import WIDE

pytestmark = [
    pytest.mark.ray,
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="Ray would find real GPUs too"),
]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, vision_model, text_model, drafter):
    arguments = vision_model, text_model, drafter, json.dumps(chat(WIDE, "?"))
    with watched_environment(tmp_path_factory.mktemp("cluster")) as environment:
        environment["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
        command = [sys.executable, "-m", "tests.kit.declared_gpus", *arguments]
        output = subprocess.check_output(command, env=os.environ | environment, timeout=600)
    return json.loads(output.splitlines()[-1])


def test_workers_that_share_a_bundle_are_given_one_gpu(seen):
    first, *others = seen["one GPU"]
    assert first[2] is not None
    assert others == [first, first]


def test_a_worker_sees_only_its_own_gpu_whatever_its_node_says(seen):
    assert seen["two shards"]["visible"] == [gpu for _, gpu in seen["two shards"]["places"]]


def test_stages_span_nodes_and_a_batch_enters_each_once(seen):
    encoder, *stages, drafter = map(tuple, seen["three GPUs"]["places"])
    assert (encoder, drafter) == (stages[0], stages[-1])
    assert len(set(stages)) == 3
    assert (stages[0][0] == stages[1][0]) != (stages[1][0] == stages[2][0])
    assert seen["three GPUs"]["transports"] == ["cuda-ipc", "nccl", "nccl", "cuda-ipc"]


def test_such_a_pipeline_answers_as_transformers_does(seen, oracle):
    for answer in seen["three GPUs"]["answers"]:
        oracle.assert_greedy((WIDE, "?"), 12, answer)
    assert seen["three GPUs"]["drafts"] > 0


def test_only_the_stage_that_was_killed_is_replaced(seen):
    assert seen["three GPUs"]["restarts"] == [0, 0, 1, 0, 0]


def test_shards_have_a_gpu_each_on_one_node_and_are_replaced_together(seen, oracle):
    encoder, leader, follower, drafter = map(tuple, (sharded := seen["two shards"])["places"])
    assert leader[0] == follower[0] != encoder[0] and leader != follower and encoder == drafter
    assert (sharded["transports"], sharded["restarts"]) == (["nccl", "nccl"], [0, 1, 1, 0])
    for answer in sharded["answers"]:
        oracle.assert_greedy((WIDE, "?"), 12, answer)
    assert "one node for the 4 shards of each stage" in seen["no such node"]
    assert seen["nodes of shards"] == 1


def test_its_pool_fills_the_fullest_gpu(seen):
    assert 0.99 * FREE_BYTES < max(seen["three GPUs"]["pool_bytes"]) <= FREE_BYTES


def test_nothing_outlives_a_pipeline_or_its_owner(seen):
    assert seen["three GPUs"]["folders_left"] == []
    assert seen["freed"]


def test_gpus_that_cannot_be_used_give_way_to_the_cpu_unless_they_were_asked_for(seen):
    notice, devices = seen["found"]
    assert devices == ["cpu"]
    assert notice == f"Serving on the CPU, since {seen['asked for']}"
    assert seen["asked for"].startswith("the GPU at 127.0.0.1 cannot be used: ")


def test_too_few_gpus_are_refused_with_the_numbers(seen):
    assert "needs 4 GPUs (the cluster has 3, 3 free)" in seen["too many"]
    assert "the resource 'big' (no node has it)" in seen["unpinnable"]
