"""What each node downloads, and what is refused before it does."""

import errno
import pickle
import re
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import load_file, save_file

from eyrie.actors import node_check
from eyrie.actors.factory import load_worker
from eyrie.actors.node_check import check_node
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, FIRST_STAGE, Address
from eyrie.deploy.cli.preflight import preflight
from eyrie.deploy.cli.train.workspace import _fingerprints
from eyrie.models.backends.reference.backend import ReferenceBackend
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.host_memory import Memory
from eyrie.models.loading import downloads
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.tensor_files import TensorFiles
from tests.kit import tiny
from tests.kit.edits import edit_json
from tests.kit.families import WRITERS
from tests.kit.hub import by_module, files_in, use_cache, write_in_files
from tests.kit.quantized import FORMATS, write_quantized

LAST_STAGE = Address("stage", 1)


@pytest.fixture
def model(hub, text_model, tmp_path):
    """It also has an audio tower, which no worker reads."""
    extra = {"audio.weight": torch.ones(9)}
    hub["a/model"] = write_in_files(text_model, tmp_path / "model", by_module, extra)
    return hub["a/model"]


def build(model="a/model", **values):
    return PipelinePlan.build(Settings(model=str(model), stage_layers="3,5", **values))


def load(plan, address):
    load_worker(plan, address, "node", send=None, defer=None)


def start(plan, address):
    """As a worker does, with its own copy of the plan."""
    plan = pickle.loads(pickle.dumps(plan))
    plan.fetch_here([address])
    load(plan, address)


def files(*stems):
    return {f"{stem}.safetensors" for stem in stems}


def set_free_disk(monkeypatch, num_bytes):
    usage = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=num_bytes))
    monkeypatch.setattr(downloads, "shutil", usage)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_each_node_downloads_what_its_worker_reads(
    hub, vision_model, tmp_path, monkeypatch, honours_ranges
):
    hub["a/model"] = write_in_files(vision_model, tmp_path / "model", by_module)
    hub["a/drafter"] = tiny.write_drafter(tmp_path / "drafter", without=["embed_tokens.weight"])
    hub.honours_ranges = honours_ranges
    plan = build(drafter="a/drafter")
    assert hub.downloads == []
    expected = [
        files("vision"),
        files("embed_tokens", 0, 1, 2),
        files(3, 4, 5, 6, 7, "norm", "lm_head"),
        files("model", "embed_tokens", "norm"),
    ]
    for address, own in zip(plan.addresses, expected, strict=True):
        use_cache(monkeypatch, cache := tmp_path / str(address))
        hub.asked.clear()
        plan.fetch_here([address])
        assert files_in(cache) == own
        load(plan, address)
        assert hub.downloads == sorted(own)
        assert not any(asked.is_ranged for asked in hub.asked), "the plan has the headers"


@pytest.mark.parametrize("family", WRITERS)
def test_a_dry_run_reads_what_the_workers_do(model_of, monkeypatch, family):
    read, real = set(), TensorFiles.__getitem__
    monkeypatch.setattr(TensorFiles, "__getitem__", lambda f, n: read.add(n) or real(f, n))
    plan = PipelinePlan.build(Settings(model=str(model_of(family)), pipeline_parallel_size=2))
    planned = read.copy()
    read.clear()
    for address in plan.addresses:
        load(plan, address)
    assert planned == read


def test_quantised_experts_are_fetched_although_few_are_checked(hub, model_of, tmp_path):
    quantized, _ = write_quantized(model_of("qwen3_moe"), tmp_path, FORMATS["fp8 by block"])

    def by_expert(name):
        return expert[0] if (expert := re.search(r"\d+\.mlp\.experts\.\d+", name)) else "rest"

    hub["a/model"] = write_in_files(quantized, tmp_path / "model", by_expert)
    plan = build()
    plan.fetch_here([FIRST_STAGE])
    fetched = hub.downloads
    load(plan, FIRST_STAGE)
    assert hub.downloads == fetched
    assert {name[0] for name in fetched if ".experts.1." in name} == {"0", "1"}  # 2 is dense


def test_a_tensor_that_was_not_fetched_can_still_be_read(hub, model):
    name = "model.layers.4.mlp.up_proj.weight"
    tensors = Checkpoint.find("a/model").tensors()
    assert tensors[name].equal(load_file(model / "4.safetensors")[name])
    assert hub.downloads == ["4.safetensors"]


@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_models_own_drafter_is_seen_and_not_fetched(hub, model, is_indexed):
    save_file({"model.mtp.weight": torch.ones(3)}, model / "mtp.safetensors")
    if is_indexed:
        index = model / "model.safetensors.index.json"
        edit_json(index, "weight_map", **{"model.mtp.weight": "mtp.safetensors"})
    plan = build()
    plan.target.fetch_weights()
    assert list(_fingerprints("model", plan.target)), "training reads a little of many tensors"
    assert files("mtp", "audio").isdisjoint(hub.downloads)
    for target in plan.target, build(model).target:
        assert target.tensors()["model.mtp.weight"].tolist() == [1, 1, 1]


def test_inklings_drafter_fetches_its_file_and_nobody_the_audio_tower(hub, model_of, tmp_path):
    source = model_of("inkling_mm_model")

    def by_part(name):
        return name.split(".")[2 if name.startswith("model.llm.") else 1]

    hub["a/model"] = write_in_files(source, tmp_path / "model", by_part)
    shutil.copy(source / "mtp.safetensors", hub["a/model"])
    plan = build()
    start(plan, DRAFTER)
    assert hub.downloads == sorted(files("mtp", "embed", "embed_norm", "norm", "unembed"))
    for address in plan.addresses:
        start(plan, address)
    left = {path.name for path in hub["a/model"].glob("*.safetensors")} - set(hub.downloads)
    assert left == files("audio")


def test_a_long_header_is_read_without_its_file_from_a_mirror_that_ignores_ranges(hub, tmp_path):
    tensors = {f"tensor.{number}": torch.zeros(1) for number in range(2000)}
    save_file(tensors, tmp_path / "model.safetensors")
    hub["a/model"], hub.honours_ranges = tmp_path, False
    assert set(Checkpoint.find("a/model").tensors()) == set(tensors)
    assert hub.downloads == []


def test_a_second_start_asks_only_for_the_newest_commit(hub, model):
    for _ in range(2):
        hub.asked.clear()
        plan = build()
        for address in plan.addresses:
            check_node(plan, [address], "the node")
            start(plan, address)
    assert len(hub.asked) == 1


def test_offline_any_node_that_has_served_can_plan_and_load(hub, model, tmp_path, monkeypatch):
    plan = build()
    use_cache(monkeypatch, tmp_path / "other node")
    start(plan, LAST_STAGE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    start(plan := build(), LAST_STAGE)
    with pytest.raises(CheckpointError, match=r"lacks .*safetensors of a/model, and HF_HUB_OFF"):
        start(plan, FIRST_STAGE)


def test_offline_with_a_cache_that_another_program_filled(hub, model, monkeypatch):
    save_file({"model.mtp.weight": torch.ones(3)}, model / "mtp.safetensors")
    snapshot = build().target.checkpoint.source
    shutil.rmtree(snapshot.cache_folder / "eyrie-headers")
    for name in files("embed_tokens", *range(8), "norm", "lm_head"):
        shutil.copy(model / name, snapshot.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    start(build(), LAST_STAGE)
    (snapshot.folder / "lm_head.safetensors").unlink()
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set"):
        build()


def test_a_nodes_folder_needs_only_its_own_files(model):
    plan = build(model)
    (model / "0.safetensors").unlink()
    start(plan, LAST_STAGE)
    with pytest.raises(CheckpointError, match=r"0\.safetensors is missing"):
        start(plan, FIRST_STAGE)
    shutil.rmtree(model)
    with pytest.raises(CheckpointError, match="this node has no folder"):
        start(plan, LAST_STAGE)


def test_tensors_that_contradict_the_config_are_refused_before_any_download(hub, model):
    edit_json(model / "config.json", intermediate_size=50)
    with pytest.raises(CheckpointError, match=r"config\.json implies \[50, 32\]"):
        build()
    assert hub.downloads == []


def test_a_drafters_vocabulary_is_checked_where_it_is_downloaded(hub, model, drafter, tmp_path):
    (folder := tmp_path / "drafter").mkdir()
    hub["a/drafter"] = tiny.flatten_drafter(drafter, folder, {"d2t": torch.full([100], 205)})
    plan = build(drafter="a/drafter")
    with pytest.raises(CheckpointError, match="205 to 304, but the vocabulary has 304"):
        start(plan, DRAFTER)


@pytest.mark.parametrize("content", [b"", b"<html>Sign in</html>", b"\x02\0\0\0\0\0\0\0[]"])
def test_a_file_that_is_no_safetensors_file(model, content):
    (model / "2.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"2\.safetensors of a/model is damaged"):
        build()


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((403, "GatedRepo"), "is gated; accept its terms"), ((404, "EntryNotFound"), "404")],
)
def test_a_hub_that_withholds_a_file(hub, model, tmp_path, monkeypatch, refusal, cause):
    plan = build()
    hub.on_file = lambda asked: asked.path.endswith("/1.safetensors") and refusal
    with pytest.raises(CheckpointError, match=rf"lacks 1\.safetensors of a/model, .*{cause}"):
        start(plan, FIRST_STAGE)
    use_cache(monkeypatch, tmp_path / "empty")
    with pytest.raises(CheckpointError, match=rf"lacks 1\.safetensors of a/model, .*{cause}"):
        build()


def test_a_disk_that_fills_during_the_download(model, monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    plan = build()
    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(CheckpointError, match=r"\(No space left on device\); make room there"):
        start(plan, FIRST_STAGE)


def test_files_download_together_and_their_progress_is_logged(hub, model, monkeypatch, capsys):
    plan, together = build(), threading.Barrier(4)
    monkeypatch.setattr(downloads, "_REPORT_INTERVAL_S", 0.02)
    monkeypatch.setattr(downloads, "_gib", str)

    def hold(asked):
        together.wait(10)
        time.sleep(0.2 * asked.path.endswith("/0.safetensors"))

    hub.on_file = hold
    plan.fetch_here([FIRST_STAGE])
    total = sum((model / name).stat().st_size for name in files("embed_tokens", 0, 1, 2))
    first, *others, last = capsys.readouterr().out.splitlines()
    assert first == f"Downloading {total} of a/model, in 4 files"
    assert f"Downloaded {total - (model / '0.safetensors').stat().st_size} of {total}" in others
    assert last == f"Downloaded {total} of {total}"


def test_a_node_needs_disk_only_for_the_files_that_it_lacks(hub, model, monkeypatch):
    plan = build()
    needed = sum((model / name).stat().st_size for name in files("embed_tokens", 0, 1, 2))
    set_free_disk(monkeypatch, needed - 1)
    with pytest.raises(CheckpointError, match=r"the node has .* of disk free .* must download"):
        check_node(plan, [FIRST_STAGE], "the node")
    assert hub.downloads == []
    set_free_disk(monkeypatch, needed)
    check_node(plan, [FIRST_STAGE], "the node")

    start(plan, FIRST_STAGE)
    set_free_disk(monkeypatch, 0)
    hub.commit = "2" * 40  # with the same weights
    check_node(build(), [FIRST_STAGE], "the node")


def test_the_command_downloads_only_for_its_own_machine_and_only_what_fits(hub, model, monkeypatch):
    def examine(**values):
        with preflight(Settings(model="a/model", num_gpus=0, **values)):
            return hub.downloads

    plan = build()
    memory = Memory(plan.weight_bytes(plan.addresses) - 1, 0)
    monkeypatch.setattr(node_check, "measure_host", lambda: memory)
    with pytest.raises(StartupError, match=r"this machine has .* --quantization int8"):
        examine()
    assert examine(ray_address="auto") == []
    assert examine(quantization="int8") == sorted(
        files("embed_tokens", *range(8), "norm", "lm_head")
    )


@pytest.mark.parametrize("format", ["fp8 by block", "awq"])
def test_the_estimate_has_the_scales_of_quantised_matrices(text_model, tmp_path, format):
    quantized, _ = write_quantized(text_model, tmp_path, FORMATS[format])
    plan, held = build(quantized), []
    backend = ReferenceBackend(DeviceConfig.on_cpu("float32"))
    backend.make_linear = lambda weight, bias: held.append(weight)
    StageWorker(plan, backend, 0, send=None)
    assert plan.weight_bytes([FIRST_STAGE]) == sum(m.codes.nbytes + m.scales.nbytes for m in held)
