"""Stages of several shards, against transformers and against stages of one."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eyrie.actors.plan import PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, ENCODER, FIRST_STAGE, Address
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.sharding import Sharding
from tests.kit import tiny
from tests.kit.dflash import PlainDFlash
from tests.kit.eagle import PlainEagle
from tests.kit.families import MISTRAL4, VISION, WRITERS
from tests.kit.gemma4 import write_assistant
from tests.kit.marks import slow
from tests.kit.mistral_models import MistralOracle
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.quantized import FORMATS, write_quantized
from tests.kit.rig import HOT, Rig, Scripted, make_plan, output
from tests.kit.tiny import NUM_LAYERS, WIDE

SECOND_SHARD = Address("stage", 0, 1)


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    """Two shards cut its `down_proj` at input 48, which is inside a group of 32."""
    sizes = {"num_hidden_layers": 2, "head_dim": 16, "intermediate_size": 96}
    biases = {"attention_bias": True, "mlp_bias": True}
    return tiny.write_llama(tmp_path_factory.mktemp("short"), **sizes, **biases)


def logits_of(model, num_shards, **changes):
    rig = Rig(model, "none", [1], num_shards=num_shards, **changes)
    rig.answer("Hello", max_tokens=2, ignore_eos=True)
    return torch.cat(rig.logits)


def assert_shards_change_nothing(model, num_shards=2, **changes):
    assert_same(logits_of(model, num_shards, **changes), logits_of(model, 1, **changes))


@pytest.mark.parametrize("family", WRITERS)
def test_logits_and_aux_hidden_states_of_two_stages_of_two_shards(model_of, family):
    """The cut leaves deepstack embeddings and per-layer inputs to pass to the second stage."""
    model, parts = model_of(family), (WIDE, "?") if family in VISION else ("Once upon a time",)
    rig = Rig(model, Scripted([]), [2], num_shards=2, max_num_batched_tokens=14)
    answer = rig.answer(*parts, max_tokens=2, ignore_eos=True)
    logits, hidden_states = oracle_for(model).forward(parts, answer[:-1])
    assert_same(torch.cat(rig.logits), logits[-2:])
    expected = torch.cat([hidden_states[layer] for layer in Scripted.aux_layer_ids], -1)
    assert_same(rig.valid_aux_hidden_states(), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", slow("gemma4"), slow("mistral4")])
def test_more_shards_than_kv_heads(model_of, family):
    assert_shards_change_nothing(model_of(family), 4)


def test_three_shards_with_a_vocabulary_and_kv_heads_that_do_not_divide(tmp_path):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 36}
    model = tiny.write_llama(tmp_path, num_hidden_layers=2, vocab_size=307, **heads)
    assert_shards_change_nothing(model, 3)


def test_latent_attention_with_biases_and_one_query_projection(tmp_path):
    changes = {"q_lora_rank": None, "attention_bias": True, "num_hidden_layers": 2}
    assert_shards_change_nothing(tiny.write_text_model(tmp_path, "mistral4", **MISTRAL4 | changes))


@pytest.mark.parametrize("name", FORMATS)
def test_each_quantised_format(short_model, tmp_path, name):
    quantized, _ = write_quantized(short_model, tmp_path, FORMATS[name])
    assert_shards_change_nothing(quantized)
    plans = (draw(quantized, tensor_parallel_size=count) for count in (1, 2))
    whole, halves = (plan.weight_bytes(plan.addresses) for plan in plans)
    assert halves < 1.1 * whole, "nothing was dequantised"


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("inkling_text", "fp8 by block"),
        ("llama4_text", "awq"),
        ("mistral4", "fp8 by block"),  # cut inside a word of codes
        ("qwen3_5", "gptq"),
        ("qwen3_vl_moe", "fp8 by block"),
    ],
)
def test_quantised_experts_and_fused_heads(model_of, tmp_path, family, name):
    assert_shards_change_nothing(write_quantized(model_of(family), tmp_path, FORMATS[name])[0])


@pytest.mark.parametrize(
    ("shape", "quantization"), [("Ministral 3", "fp8 by tensor"), ("Large 3", "NVFP4")]
)
def test_mistrals_own_format(tmp_path, shape, quantization):
    assert_shards_change_nothing(MistralOracle(tmp_path, shape, quantization=quantization).folder)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantising_at_load_loses_no_more_in_shards(short_model, quantization):
    """Each shard finds its own scales, so the weights are not quite those of one shard."""
    rounding = replace(DeviceConfig.on_cpu(), quantization=quantization)
    exact = logits_of(short_model, 1)[0]
    whole, halves = (logits_of(short_model, n, device_config=rounding)[0] for n in (1, 2))
    assert 1e-4 < (halves - exact).norm() < 1.5 * (whole - exact).norm()


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_vl", "eagle3"),
        ("qwen3_5", "mtp"),
        ("gemma4_text", "assistant"),
        slow("inkling_mm_model", "mtp"),
        slow("mistral3", "eagle"),
        slow("qwen3", "dflash"),
    ],
)
def test_a_drafter_drafts_alike_for_a_mixed_batch(model_of, drafter, tmp_path, family, kind):
    model = model_of(family)
    drafter = {
        "eagle3": lambda: drafter,
        "mtp": lambda: None,
        "assistant": lambda: write_assistant(tmp_path, model, has_clusters=False),
        "eagle": lambda: PlainEagle("mistral").write(tmp_path),
        "dflash": lambda: PlainDFlash().write_zlab(tmp_path),
    }[kind]()

    def run(num_shards):
        rig = Rig(model, drafter, [3], num_shards=num_shards, max_num_batched_tokens=20)
        prompts = [("Hi",), (WIDE, "?") if family in VISION else ("Once upon a time",)]
        requests = [rig.add(*parts, max_tokens=10, seed=1, **HOT) for parts in prompts]
        rig.run()
        assert 0 < rig.stats.accepted_tokens < rig.stats.draft_tokens
        return list(map(output, requests)), torch.cat(rig.draft_logits)

    (answers, draft_logits), (expected, expected_logits) = run(2), run(1)
    assert answers == expected
    assert_same(draft_logits, expected_logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "mistral4"])
def test_a_step_has_two_sums_for_each_layer_and_one_for_the_logits(model_of, family):
    rig = Rig(model_of(family), Scripted([]), [3], num_shards=2)
    rig.answer("Hi", max_tokens=1)
    assert Counter(rig.pipeline.calls) == {"broadcast": 2, "all_reduce": 2 * NUM_LAYERS + 1}


class FileReads(TorchDispatchMode):
    """Notes each byte of a mapped file that an operation reads. Making a view reads none."""

    def __init__(self, monkeypatch, path):
        super().__init__()
        self.was_read, self._mapped = torch.zeros(path.stat().st_size, dtype=torch.bool), {}
        from_file = torch.from_file

        def map_file(*arguments, **options):
            mapped = from_file(*arguments, **options)
            self._mapped[mapped.untyped_storage().data_ptr()] = mapped
            return mapped

        monkeypatch.setattr(torch, "from_file", map_file)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for each in () if func.is_view else tree_leaves([args, kwargs]):
            if isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() in self._mapped:
                size = each.itemsize
                strides = [*(stride * size for stride in each.stride()), 1]
                start = each.storage_offset() * size
                self.was_read.as_strided([*each.shape, size], strides, start).fill_(True)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", [None, "awq", "gptq", "W8A8", "W4A16", "NVFP4", "fp8 by block"])
def test_a_shard_reads_only_its_own_half_of_each_matrix(short_model, tmp_path, monkeypatch, name):
    model = write_quantized(short_model, tmp_path, FORMATS[name])[0] if name else short_model
    plan, path = make_plan(model, num_shards=2)[0], model / "model.safetensors"
    with FileReads(monkeypatch, path) as reads:
        StageWorker(plan, select_backend(DeviceConfig.on_cpu()), 0, None, Sharding(1, 2))
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    shares = {
        tensor: reads.was_read[start:][slice(*entry["data_offsets"])].float().mean().item()
        for tensor, entry in json.loads(raw[8:start]).items()
        if tensor.endswith(("weight", "weight_packed")) and "norm" not in tensor
    }
    assert shares.pop("model.embed_tokens.weight") == 0
    assert len(shares) == 15 and set(shares.values()) == {0.5}


def draw(model, num_gpus=0, **values):
    return PipelinePlan.build(Settings.parse({"model": str(model)} | values), num_gpus)


def test_memory_goes_by_shard(model_of):
    whole, halves, quarters = (
        draw(model_of("qwen3_5"), 4, tensor_parallel_size=count) for count in (1, 2, 4)
    )
    assert quarters.gpus == (
        (ENCODER, FIRST_STAGE),
        (SECOND_SHARD,),
        (Address("stage", 0, 2),),
        (Address("stage", 0, 3), DRAFTER),
    )
    one, other = [FIRST_STAGE], [SECOND_SHARD]
    assert whole.page_bytes(one) == 2 * halves.page_bytes(other) == 2 * quarters.page_bytes(other)
    assert whole.state_bytes(one) == 2 * halves.state_bytes(other)
    assert halves.weight_bytes(one + other) == whole.weight_bytes(one)
    assert halves.weight_bytes(one) - halves.weight_bytes(other) == tiny.VOCAB_SIZE * tiny.WIDTH * 4


def test_shards_divide_their_stages_cores(text_model, drafter):
    values = {"stage_cores": "0-4|8-9", "tensor_parallel_size": 2, "drafter": str(drafter)}
    plan = PipelinePlan.validate(Settings.parse({"model": str(text_model)} | values))
    assert list(map(plan.cores_of, plan.addresses)) == [{0, 1}, {2, 3, 4}, {8}, {9}, {8, 9}]


@pytest.mark.parametrize(
    ("family", "num_gpus", "values", "reason"),
    [
        ("llama", 0, {"tensor_parallel_size": 3}, "is 3, which .* the sizes that do are 1, 2, 4$"),
        ("inkling_text", 0, {"tensor_parallel_size": 4}, "the sizes that do are 1, 2$"),
        ("llama", 3, {"tensor_parallel_size": 2, "stage_layers": "4,4"}, "needs 4 GPUs, .* is 3"),
        ("llama", 0, {"tensor_parallel_size": 2, "stage_cores": "0"}, "a core for each shard"),
    ],
)
def test_a_size_that_cannot_work_is_refused_from_the_config_alone(
    model_of, tmp_path, family, num_gpus, values, reason
):
    (tmp_path / "config.json").write_bytes((model_of(family) / "config.json").read_bytes())
    with pytest.raises(StartupError, match=reason):
        draw(tmp_path, num_gpus, **values)
