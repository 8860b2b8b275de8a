"""Published configurations on the meta device, from the tensors that transformers would save."""

import json
from collections import Counter

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import MtpModel

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, FIRST_STAGE
from eyrie.models.backends.select import META
from eyrie.models.decoder import DecoderSlice
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.loading import tensor_files
from eyrie.models.loading.weights import Weights
from tests.kit import published
from tests.kit.dflash import dflash_modules
from tests.kit.marks import slow
from tests.kit.mtp import make_mtp_head, published_head_tensors, published_tensors


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def meta_model(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForImageTextToText.from_config(config)


def saved_tensors(model):
    return revert_weight_conversion(model, model.state_dict())


def store_without_data(saved, folder, monkeypatch):
    """Returns a set that gains each tensor's name as it is read."""
    reads = set()
    entries = {
        name: tensor_files._Entry(
            tensor.shape, tensor.dtype, lambda name=name: reads.add(name) or saved[name]
        )
        for name, tensor in saved.items()
    }
    (folder / "model.safetensors").touch()
    others = tensor_files._list_safetensors
    monkeypatch.setattr(
        tensor_files, "_list_safetensors", lambda at: entries if at.parent == folder else others(at)
    )
    return reads


def reads_of_the_target(plan, reads):
    """For each tensor, the number of stages and encoders that read it."""
    readers, weights = Counter(), Weights(plan.target.tensors(), META)
    reads.clear()
    for layers in plan.stages:
        DecoderSlice(weights, plan.target.spec, layers, num_pages=1, page_size=1)
        readers.update(reads)
        reads.clear()
    plan.vision_model().load_encoder(weights)
    return readers + Counter(reads)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("QWEN2_5_VL_7B", 8.3),
        ("QWEN3_VL_8B", 8.8),
        ("MISTRAL_SMALL_3_1", 24.0),
        ("LLAMA_4_SCOUT", 108.6),
    ],
)
def test_each_tensor_is_read_by_exactly_one_worker(tmp_path, monkeypatch, name, billions):
    folder = write_config(tmp_path, getattr(published, name))
    saved = saved_tensors(meta_model(folder))
    assert round(sum(tensor.numel() for tensor in saved.values()) / 1e9, 1) == billions

    reads = store_without_data(saved, tmp_path, monkeypatch)
    plan = PipelinePlan.build(Settings(model=folder, pipeline_parallel_size=4))
    assert reads_of_the_target(plan, reads) == dict.fromkeys(saved, 1)
    assert len(plan.stages[-1]) <= len(plan.stages[0]), "the last stage also has the head"


@pytest.mark.parametrize("name", ["QWEN3_VL_8B", slow("LLAMA_4_SCOUT"), slow("GEMMA4_31B")])
def test_eight_shards_each_hold_an_eighth_and_the_leader_the_embeddings(
    tmp_path, monkeypatch, name
):
    folder = write_config(tmp_path, getattr(published, name))
    saved = {n: t.bfloat16() for n, t in saved_tensors(meta_model(folder)).items()}
    store_without_data(saved, tmp_path, monkeypatch)
    plan = PipelinePlan.build(Settings(model=folder, tensor_parallel_size=8), num_gpus=8)
    spec = plan.target.spec
    leader, *others = (plan.weight_bytes([shard]) for shard in plan.shards_of(FIRST_STAGE))
    assert others == pytest.approx([2 * sum(spec.layer_sizes) / 8] * 7, rel=0.02)
    assert leader - others[0] == 2 * spec.vocab_size * spec.hidden_size


@pytest.mark.parametrize(("name", "billions"), [("INKLING", 975), ("INKLING_SMALL", 276)])
def test_inklings_tensors_and_those_of_all_its_modules(tmp_path, monkeypatch, name, billions):
    folder = write_config(tmp_path, getattr(published, name))
    model = meta_model(folder)
    with torch.device("meta"):
        saved, modules = saved_tensors(model), published_tensors(model, MtpModel(model, 8))
    assert sum(tensor.numel() for tensor in saved.values()) / 1e9 == pytest.approx(billions, 0.05)

    reads = store_without_data(saved | modules, tmp_path, monkeypatch)
    settings = Settings(model=folder, pipeline_parallel_size=8, num_speculative_tokens=8)
    plan = PipelinePlan.build(settings, num_gpus=8)
    assert max(map(len, plan.stages[1:])) == (plan.target.spec.num_layers - 2) // 8
    assert reads_of_the_target(plan, reads) == {n: 1 for n in saved if ".audio." not in n}
    reads.clear()
    plan.drafter.load(META, num_pages=1, page_size=1)
    borrowed = [f"model.llm.{part}.weight" for part in ("embed", "embed_norm", "norm", "unembed")]
    assert Counter(reads) == dict.fromkeys([*modules, *borrowed], 1)
    assert (plan.target.eos_token_ids, plan.max_model_len) == ({200006}, 2**20)
    assert len(plan.scheduler_config.cache_groups) > 1, "windows free their pages"


@pytest.mark.parametrize(
    ("name", "num_drafts"), [("QWEN3_8B_ZLAB_DFLASH", 15), ("QWEN3_8B_SPECULATORS_DFLASH", 7)]
)
def test_a_dflash_drafter_and_what_it_borrows(tmp_path, monkeypatch, name, num_drafts):
    config = getattr(published, name)
    model = write_config(tmp_path / "target", published.QWEN3_VL_8B)
    drafter = write_config(tmp_path / "drafter", config)
    with torch.device("meta"):
        layers = transformers.Qwen3Config(**published.QWEN3_8B_DFLASH_LAYERS)
        own = dflash_modules(layers, 5).state_dict()
        if size := config.get("draft_vocab_size"):
            own |= {"lm_head.weight": torch.empty(size, 4096), "d2t": torch.empty(size).long()}
    store_without_data(saved_tensors(meta_model(model)), tmp_path / "target", monkeypatch)
    store_without_data(own, tmp_path / "drafter", monkeypatch)
    plan = PipelinePlan.build(Settings(model=model, drafter=drafter), num_gpus=1)
    assert plan.drafter.aux_layer_ids == (2, 10, 18, 26, 34)
    assert plan.scheduler_config.num_speculative_tokens == num_drafts
    num_weights = 1.049e9 + 4096 * (151936 + (size or 151936))
    assert plan.footprints[DRAFTER].num_weights == pytest.approx(num_weights, 0.001)


@pytest.mark.parametrize(
    ("name", "billions", "state_mib"),
    [("QWEN3_5_0_8B", 0.9, 18), ("QWEN3_5_27B", 27.4, 144), ("QWEN3_5_35B_A3B", 35.1, 60)],
)
def test_qwen3_5s_tensors_and_those_of_its_head(tmp_path, monkeypatch, name, billions, state_mib):
    folder = write_config(tmp_path, getattr(published, name))
    model = meta_model(folder)
    with torch.device("meta"):
        saved, head = model.state_dict(), published_head_tensors(make_mtp_head(model))
    assert round(sum(tensor.numel() for tensor in model.parameters()) / 1e9, 1) == billions

    reads = store_without_data(saved | head, tmp_path, monkeypatch)
    plan = PipelinePlan.build(Settings(model=folder, pipeline_parallel_size=4), num_gpus=4)
    assert reads_of_the_target(plan, reads) == dict.fromkeys(saved, 1)
    reads.clear()
    plan.drafter.load(META, num_pages=1, page_size=1)
    borrowed = [f"model.language_model.{part}.weight" for part in ("embed_tokens", "norm")]
    assert reads == {*head, *borrowed, "lm_head.weight"}
    assert 1 < plan.state_bytes(plan.addresses) / (state_mib << 20) < 1.25, "drafts add little"
    assert plan.max_model_len == 262_144


@pytest.mark.parametrize(
    ("name", "billions", "kv_size", "last_stage"),
    [
        ("GEMMA4_E2B", 5.1, 12 * 512 + 3 * 1024, range(13, 35)),
        slow("GEMMA4_E4B", 7.9, 20 * 1024 + 4 * 2048, range(22, 42)),
        slow("GEMMA4_31B", 31.3, 50 * 8192 + 10 * 4096, range(31, 60)),
        ("GEMMA4_26B_A4B", 25.8, 25 * 4096 + 5 * 2048, range(15, 30)),
    ],
)
def test_gemma4s_tensors_stages_and_memory(
    tmp_path, monkeypatch, name, billions, kv_size, last_stage
):
    folder = write_config(tmp_path, getattr(published, name))
    saved = {n: t.bfloat16() for n, t in saved_tensors(meta_model(folder)).items()}
    del saved["lm_head.weight"]
    assert round(sum(tensor.numel() for tensor in saved.values()) / 1e9, 1) == billions

    reads = store_without_data(saved, tmp_path, monkeypatch)
    plan = PipelinePlan.build(Settings(model=folder, pipeline_parallel_size=2))
    tables = [n for n in saved if "embed_tokens" in n]
    expected = {n: 1 for n in saved if "audio" not in n} | {tables[0]: 2}  # it is the head too
    assert reads_of_the_target(plan, reads) == expected
    assert (plan.stages[-1], plan.target.spec.kv_size_per_token) == (last_stage, kv_size)
    assert len(plan.scheduler_config.cache_groups) > 1, "windows free their pages"

    print(
        [sum(plan.target.spec.layer_sizes[a:b]) for a, b in ((0, 15), (15, 35))],
        last_stage,
    )
    # A CPU leaves the tables in their file, and a GPU holds them.
    (on_gpu,) = plan.target.footprints(plan.stages[:1], DeviceConfig.on_gpu())
    more = on_gpu.weight_bytes - plan.weight_bytes([FIRST_STAGE])
    assert more == sum(saved[n].nbytes for n in tables)


@pytest.mark.slow
def test_gemma4s_assistant_and_what_it_borrows(tmp_path, monkeypatch):
    model = write_config(tmp_path / "target", published.GEMMA4_E2B)
    drafter = write_config(tmp_path / "drafter", published.GEMMA4_E2B_ASSISTANT)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(drafter)
        own = transformers.Gemma4AssistantForCausalLM(config).state_dict()
    del own["lm_head.weight"]
    borrowed = store_without_data(
        saved_tensors(meta_model(model)), tmp_path / "target", monkeypatch
    )
    reads = store_without_data(own, tmp_path / "drafter", monkeypatch)
    # Offline, tensors without data would count as not downloaded.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    plan = PipelinePlan.build(Settings(model=model, drafter=drafter))
    assert (plan.drafter.aux_layer_ids, plan.drafter.kv_size_per_token) == ((13, 14, 35), 1536)
    borrowed.clear()
    plan.drafter.load(META, num_pages=1, page_size=1)
    assert reads == set(own)
    assert {name.split(".")[-2] for name in borrowed} == {
        *("embed_tokens", "norm", "input_layernorm", "k_proj", "v_proj", "k_norm")
    }


def test_a_qwen3_drafter_is_refused_on_qwen2_5_before_any_weights_are_needed(tmp_path):
    model = write_config(tmp_path / "target", published.QWEN2_5_7B)
    drafter = write_config(tmp_path / "drafter", published.QWEN3_8B_EAGLE3)
    both = (
        "width 4096, the target's are 3584; its vocabulary has 151936 tokens, the target's 152064"
    )
    with pytest.raises(CheckpointError, match=both):
        PipelinePlan.build(Settings(model=model, drafter=drafter))
