from itertools import product

import pytest

from eyrie.cluster.endpoints import Location, plan_links
from eyrie.cluster.errors import StartupError
from eyrie.cluster.placement import (
    assign_devices,
    check_worker_resources,
    cpu_bundles,
    form_gangs,
    gpu_bundles,
)
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, Address


def pipeline(num_encoders, num_stages, num_shards=1):
    encoders = [Address("encoder", rank) for rank in range(num_encoders)]
    shards = product(range(num_stages), range(num_shards))
    return [*encoders, *(Address("stage", *each) for each in shards), DRAFTER]


def describe(bundles):
    return " | ".join(" ".join(map(str, [*workers, *resources])) for workers, resources in bundles)


@pytest.mark.parametrize(
    ("num_encoders", "num_nodes", "pins", "expected"),
    [
        (1, 2, {}, "encoder stage-0 CPU | stage-1 drafter CPU"),
        (1, 9, {}, "encoder CPU | stage-0 CPU | stage-1 drafter CPU"),
        (2, 2, {}, "encoder stage-0 CPU | encoder-1 stage-1 drafter CPU"),
        (2, 3, {}, "stage-0 CPU | stage-1 drafter CPU | encoder encoder-1 CPU"),
        (1, 1, {"encoder": "eye"}, "encoder CPU eye | stage-0 stage-1 drafter CPU"),
        (0, 1, {"stage": "a", "stage-1": "b"}, "stage-0 CPU a | stage-1 drafter CPU b"),
        (0, 2, {"drafter": "d"}, "stage-0 CPU | stage-1 CPU | drafter CPU d"),
    ],
)
def test_roles_spread_over_nodes_and_follow_their_pins(num_encoders, num_nodes, pins, expected):
    assert describe(cpu_bundles(pipeline(num_encoders, 2), num_nodes, pins)) == expected


def test_a_gpu_carries_the_pins_of_its_workers():
    bundles = gpu_bundles(assign_devices(pipeline(2, 1), 3), {"encoder-0": "eye"})
    assert describe(bundles) == "stage-0 GPU | encoder drafter GPU eye | encoder-1 GPU"


def test_a_stages_shards_share_a_node_and_only_its_leader_has_links():
    workers = pipeline(1, 2, 2)
    expected = "encoder CPU | stage-0 stage-0.1 CPU | stage-1 stage-1.1 drafter CPU b"
    assert describe(cpu_bundles(workers, 9, {"stage-1": "b"})) == expected
    links = plan_links(dict.fromkeys(workers, Location("")), "auto")
    assert list(map(str, links)) == [
        "encoder to stage-0",
        "stage-0 to stage-1",
        "stage-1 to drafter",
    ]


@pytest.mark.parametrize(
    ("num_gpus", "expected"),
    [
        (4, ["encoder stage-0 GPU | stage-0.1 GPU", "stage-1 GPU | stage-1.1 drafter GPU"]),
        (5, ["stage-0 GPU | stage-0.1 GPU", "stage-1 GPU | stage-1.1 GPU", "encoder drafter GPU"]),
    ],
)
def test_a_stages_gpus_are_reserved_on_one_node(num_gpus, expected):
    gangs = form_gangs(gpu_bundles(assign_devices(pipeline(1, 2, 2), num_gpus), {}))
    assert [describe(gang.bundles) for gang in gangs] == expected
    assert {gang.strategy for gang in gangs} == {"STRICT_PACK"}


def test_a_pin_must_name_a_worker():
    with pytest.raises(StartupError, match="'stage-2', but the pipeline has only drafter, stage,"):
        check_worker_resources(pipeline(0, 2), {"stage-2": "big"})


def test_every_encoder_is_linked_to_the_first_stage():
    links = plan_links(dict.fromkeys(pipeline(2, 1), Location("")), "auto")
    expected = ["encoder to stage-0", "encoder-1 to stage-0", "stage-0 to drafter"]
    assert list(map(str, links)) == expected


def test_replicas_divide_the_cluster():
    assert (Settings().gpus_among(8), Settings().gpus_among(0)) == (8, 0)
    assert Settings(num_replicas=3).gpus_among(8) == 2
    sharded = {"model": "m", "tensor_parallel_size": 4}
    assert [Settings(num_replicas=n, **sharded).gpus_among(16) for n in (1, 3, 8)] == [16, 4, 2]
    assert Settings(autoscaling_config={"max_replicas": 4}).nodes_among(3) == 1
