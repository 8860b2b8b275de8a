"""--revision names the commit that every node loads."""

import pickle
import shutil

import pytest
from huggingface_hub import constants

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.errors import CheckpointError
from tests.kit.hub import use_cache

OLD = "2" * 40


@pytest.fixture(autouse=True)
def history(hub, text_model, tmp_path):
    """The newest commit is of no use, so only the old one can be loaded."""
    hub["a/model"] = shutil.copytree(text_model, tmp_path / "newest")
    (hub["a/model"] / "config.json").write_text("{")
    hub.old_commits[OLD], hub.refs = text_model, {"v1": OLD, "refs/pr/7": OLD}


def build(revision, model="a/model"):
    return PipelinePlan.build(Settings(model=str(model), revision=revision))


@pytest.mark.parametrize("revision", ["v1", "refs/pr/7", OLD])
def test_another_node_loads_the_same_commit(revision, hub, tmp_path, monkeypatch):
    plan = pickle.loads(pickle.dumps(build(revision)))
    hub.refs = dict.fromkeys(hub.refs, hub.commit)  # the branch moves on meanwhile
    use_cache(monkeypatch, cache := tmp_path / "another node")
    plan.fetch_here(plan.addresses)
    assert [path.parent.name for path in cache.glob("*/snapshots/*/*.safetensors")] == [OLD]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert build(revision).target.checkpoint.source.commit == OLD
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        build(None)  # the old commit must not pass for main


def test_a_revision_that_does_not_exist_is_refused(text_model):
    with pytest.raises(CheckpointError, match=r"at revision 'v9'.*no such branch, tag or commit"):
        build("v9")
    with pytest.raises(CheckpointError, match="is a folder, which has no revision 'v1'"):
        build("v1", text_model)
