"""A drafter that learns while it serves, with the real scheduler and workers and no Ray."""

import errno
import gc
import shutil
import weakref
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from eyrie.actors.learner import ONLINE_RECIPE, Learner
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER
from eyrie.models.errors import CheckpointError
from eyrie.models.learning import folder as folder_module
from eyrie.models.learning.buffer import ReplayBuffer
from eyrie.models.training.features import Example
from tests.kit import tiny
from tests.kit.rig import Rig, output
from tests.kit.training import write_learnable_model

RECIPE = replace(ONLINE_RECIPE, tokens_per_update=128, learning_rate=6e-3)
SYSTEM = "You answer questions. " * 2  # so that every request has a prefix hit
_numbers = count()


def plan_for(model, folder, **settings):
    settings = Settings(model=str(model), learn_drafter=str(folder), **settings)
    return PipelinePlan.build(settings).drafter


class LearningServer:
    """Does what `LearningLoop` does, in one thread."""

    def __init__(self, model, folder, **settings):
        plan = plan_for(model, folder, **settings)
        self.rig = Rig(model, plan, cuts=[3], num_pages=1024)
        self.drafter = self.rig.pipeline.by_address[DRAFTER].drafter
        self.learner = Learner(plan, torch.device("cpu"), 1 << 24, RECIPE)

    def take_examples(self):
        return self.drafter.examples.take(()) + self.drafter.examples.take(())

    def serve(self, num_requests=12):
        """Returns the mean acceptance length."""
        before = replace(self.rig.stats)
        for _ in range(num_requests):
            self.rig.add(f"{SYSTEM}{next(_numbers)}", max_tokens=32, ignore_eos=True)
        self.rig.run()
        self.learner.add(self.take_examples())
        return num_requests * 31 / (self.rig.stats.decode_steps - before.decode_steps)

    def learn(self):
        version = self.learner.status.version
        while self.learner.status.has_work:
            self.learner.step()
        if self.learner.status.version > version:
            self.drafter.swap(self.learner.served_tensors())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_learnable_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def learnt(model, tmp_path_factory):
    """A server that has learnt from nothing, its folder, and its acceptance in each round."""
    folder = tmp_path_factory.mktemp("learnt") / "drafter"
    server, lengths = LearningServer(model, folder), []
    for _ in range(5):
        lengths.append(server.serve())
        server.learn()
    return server, folder, lengths


def test_acceptance_rises_from_nothing(learnt):
    server, _, lengths = learnt
    assert lengths[0] == 1 and lengths[-1] > 1.4
    assert all(p.candidate_length > p.served_length for p in server.learner.status.promotions)


def test_the_folder_holds_the_served_drafter_and_nothing_else(model, learnt):
    server, folder, _ = learnt
    assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors"}
    stored, served = load_file(folder / "model.safetensors"), server.learner.served_tensors()
    assert all(stored[name].equal(tensor) for name, tensor in served.items())
    again = LearningServer(model, folder)
    assert again.learner.status.version == server.learner.status.version > 0
    assert again.serve() > 1.4


def drafts_of(rig, *parts, **options):
    rig.outputs.clear()
    request = rig.add(*parts, max_tokens=24, ignore_eos=True, **options)
    rig.run()
    return request, [each.token_info for each in rig.outputs]


def test_new_weights_draft_from_a_cached_prefix_as_if_they_had_computed_it(model, learnt, tmp_path):
    server = LearningServer(model, tmp_path / "new")
    tensors = learnt[0].learner.served_tensors()
    server.drafter.swap(
        {n: -t if "k_proj" in n or "v_proj" in n else t for n, t in tensors.items()}
    )
    drafts_of(server.rig, SYSTEM)
    server.drafter.swap(tensors)
    request, drafted = drafts_of(server.rig, SYSTEM)
    fresh = Rig(model, learnt[1])
    assert request.num_cached_tokens > 32
    assert drafted == drafts_of(fresh, SYSTEM)[1]
    refreshed = kv_of(server.drafter.drafter, server.rig)
    computed = kv_of(fresh.pipeline.by_address[DRAFTER].drafter, fresh)
    assert refreshed.allclose(computed, atol=0.01)  # the stored embeddings are rounded


def kv_of(drafter, rig):
    """The drafter's KV in the first pages of the last request."""
    pages = list(rig.blocks[-1].spans[0].pages[:8])
    return drafter._kv.pools[0].view(drafter._kv.num_pages, -1)[pages]


def test_a_seed_gives_one_text_before_during_and_after_a_swap(model, learnt, tmp_path):
    server, options = LearningServer(model, tmp_path), {"temperature": 1, "seed": 5}
    before, _ = drafts_of(server.rig, SYSTEM, **options)
    during = server.rig.add(SYSTEM, max_tokens=24, ignore_eos=True, **options)
    while during.num_output_tokens < 8:
        server.rig.step()
    server.drafter.swap(learnt[0].learner.served_tensors())
    server.rig.run()
    assert server.rig.stats.draft_tokens > 0
    after, _ = drafts_of(server.rig, SYSTEM, **options)
    assert output(before) == output(during) == output(after)
    assert server.rig.stats.accepted_tokens > 0


def test_a_swap_frees_the_old_drafter_without_the_garbage_collector(model, learnt):
    server = LearningServer(model, learnt[1])
    old = weakref.ref(server.drafter.drafter)
    gc.disable()
    try:
        server.drafter.swap(learnt[0].learner.served_tensors())
        drafts_of(server.rig, SYSTEM)
        assert old() is None
    finally:
        gc.enable()


def test_a_worse_candidate_is_turned_down(model, learnt):
    server = LearningServer(model, learnt[1])
    stored, version = (learnt[1] / "model.safetensors").read_bytes(), server.learner.status.version
    server.learner.trainer._recipe = replace(RECIPE, learning_rate=10)
    for _ in range(2):
        server.serve()
        server.learn()
    assert (server.learner.status.version, server.learner.status.num_rejections) == (version, 1)
    assert (learnt[1] / "model.safetensors").read_bytes() == stored


def test_an_example_has_the_targets_states_even_after_a_prefix_hit(vision_model, tmp_path):
    server, image = LearningServer(vision_model, tmp_path), tiny.image(0)
    requests = [drafts_of(server.rig, image, "What is it?")[0] for _ in range(2)]
    computed, cached = server.take_examples()
    assert [bool(request.num_cached_tokens) for request in requests] == [False, True]
    assert computed.completion_ids.tolist() == output(requests[0])
    assert computed.token_ids.tolist() == requests[0].token_ids[1:][-len(computed.states) :]
    assert cached.token_ids.equal(computed.token_ids) and cached.states.equal(computed.states)


def test_a_request_with_a_cache_salt_is_not_learnt_from(model, tmp_path):
    server = LearningServer(model, tmp_path)
    drafts_of(server.rig, SYSTEM, cache_salt="tenant")
    assert server.take_examples() == []


def test_a_full_disk_leaves_the_last_drafter_and_still_promotes(model, tmp_path, monkeypatch):
    server = LearningServer(model, tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module, "save_file", fill_disk)
    for _ in range(2):
        server.serve()
        server.learn()
    assert server.learner.status.version == 1 and "disk full" in server.learner.status.error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_drafter_from_elsewhere_is_kept_when_it_is_replaced(model, tmp_path):
    tiny.write_drafter(tmp_path)
    original = (tmp_path / "model.safetensors").read_bytes()
    server = LearningServer(model, tmp_path)
    while not server.learner.status.version:
        server.serve()
        server.learn()
    assert (tmp_path / "original" / "model.safetensors").read_bytes() == original
    assert (tmp_path / "model.safetensors").read_bytes() != original


def test_so_is_one_that_was_learnt_for_another_model(model, learnt, tmp_path):
    folder, twin = (
        shutil.copytree(learnt[1], tmp_path / "d"),
        shutil.copytree(model, tmp_path / "m"),
    )
    server = LearningServer(twin, folder)
    for _ in range(2):
        server.learner._store()
    for name in "config.json", "model.safetensors":
        assert (folder / "original" / name).read_bytes() == (learnt[1] / name).read_bytes()
    assert str(twin) in (folder / "config.json").read_text()
    assert not (folder / "original-2").exists()


def test_a_folder_with_another_model_is_refused(model):
    with pytest.raises(CheckpointError, match="holds something other than a drafter"):
        plan_for(model, model)


def test_two_servers_cannot_learn_in_one_folder(model, tmp_path):
    plan_for(model, tmp_path).folder.lock()
    with pytest.raises(CheckpointError, match="another server is learning"):
        plan_for(model, tmp_path).folder.lock()


@pytest.mark.parametrize("name", ["params.json", "consolidated.safetensors", "model.safetensors"])
def test_a_folder_with_other_weights_and_no_config_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match="holds something other than a drafter"):
        folder_module.DrafterFolder(tmp_path, "a/b").find()


def test_a_read_only_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module.os, "access", lambda path, mode: False)  # root ignores modes
    with pytest.raises(CheckpointError, match="is read-only"):
        folder_module.DrafterFolder(tmp_path, "a/b").lock()


def test_writes_that_fail_keep_one_copy_of_the_original(tmp_path, monkeypatch):
    def fill_disk(tensors, path, metadata):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny.write_drafter(tmp_path)
    monkeypatch.setattr(folder_module, "save_file", fill_disk)
    for version in 1, 2:
        with pytest.raises(OSError, match="disk full"):
            folder_module.DrafterFolder(tmp_path, "a/b").write(b"", {}, version)
    assert [path.name for path in tmp_path.glob("original*")] == ["original"]


def test_the_tensors_keep_their_offsets_in_every_version(tmp_path):
    folder, sizes = folder_module.DrafterFolder(tmp_path, "a/b"), set()
    config = (tiny.write_drafter(tmp_path / "any") / "config.json").read_bytes()
    for version in 0, 10**9:
        folder.write(config, {"weight": torch.ones(4)}, version)
        assert folder.read_version() == version
        sizes.add((tmp_path / "model.safetensors").stat().st_size)
    assert len(sizes) == 1


def example_of(*token_ids):
    return Example(torch.tensor(token_ids), 0, torch.zeros(len(token_ids), 25))


def test_the_buffer_keeps_to_its_bytes_and_its_vocabulary_follows_the_traffic():
    buffer, known = ReplayBuffer(max_bytes=2000, epochs=1, seed=0), torch.tensor([0, 1, 2])
    for token_ids, vocabulary in [((5, 6), [0, 5, 6]), ((7, 8), [0, 7, 8])]:
        for _ in range(30):
            buffer.add(example_of(*token_ids))
            assert buffer.num_bytes <= 2000
        assert buffer.choose_vocabulary(known, vocab_size=9).tolist() == vocabulary


def test_held_out_examples_are_not_sampled_until_they_are_released():
    buffer = ReplayBuffer(max_bytes=2000, epochs=1, seed=0)
    buffer.add(old := example_of(1, 2))
    buffer.release_held_out()
    buffer.add(example_of(3, 4))
    assert [id(example) for example in buffer.sample(100)] == [id(old)]
    assert not buffer.has_tokens_due
