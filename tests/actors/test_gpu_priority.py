"""Which workers let others go first on a GPU that they share through MPS."""

import os

import pytest

from eyrie.actors.ray import worker
from eyrie.cluster.topology import DRAFTER, ENCODER, FIRST_STAGE


@pytest.mark.parametrize(
    ("address", "priority"), [(ENCODER, "1"), (FIRST_STAGE, None), (DRAFTER, None)]
)
def test_only_the_encoder_lowers_its_priority(monkeypatch, address, priority):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(worker, "find_location", lambda: None)
    monkeypatch.setattr(worker.process, "begin_loading", lambda: None)
    worker.EyrieWorker(address, num_threads=1)
    assert os.environ.get("CUDA_MPS_CLIENT_PRIORITY") == priority
