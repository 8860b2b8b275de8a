"""Qwen3.5's recurrent states through the scheduler, and the ways in which it is published."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.actors.plan import PAGE_SIZE, PipelinePlan
from eyrie.actors.warmup import make_warmup_batches
from eyrie.cluster.settings import Settings
from eyrie.models.backends.cpu.backend import CpuBackend
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from tests.kit.edits import edit_json
from tests.kit.families import write_qwen3_5
from tests.kit.marks import slow
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.quantized import formats, write_quantized
from tests.kit.rig import Rig, message, output
from tests.kit.tiny import OTHER_WIDE, TALL, WIDE

CUTS = [2, 5]  # the first stage has only recurrent layers
PROMPTS = [("Hello there",), ("A", WIDE, TALL, "?"), (OTHER_WIDE, "What?")]


@pytest.fixture
def model(model_of):
    return model_of("qwen3_5")


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def run_with_some_right_drafts(rig, scripts, lose_workers_at=None):
    """A random head is never right, so its first 0 to 3 drafts are replaced from each script."""
    for step in range(1000):
        if step == lose_workers_at:
            rig.lose_workers()
        if not rig.step():
            return
        for request, script in scripts.items():
            right = script[len(request.token_ids) :][: min(step % 4, len(request.drafts))]
            request.drafts[: len(right)] = right


def script_for(model, parts, count):
    oracle = oracle_for(model)
    return oracle.inputs(*parts).input_ids[0].tolist() + oracle.greedy(parts, count)[0]


@pytest.mark.parametrize(
    ("limit", "dtype"), [({"num_pages": 24}, "auto"), ({"num_states": 2}, "float32")], ids=str
)
def test_text_when_the_cache_is_short_and_the_workers_are_lost(model, limit, dtype):
    options = {"max_num_batched_tokens": 13, "device_config": DeviceConfig.on_cpu(dtype)}
    rig = Rig(model, None, CUTS, num_devices=2, **options | limit)
    scripts = {
        rig.add(*parts, max_tokens=24): script_for(model, parts, 24) for parts in PROMPTS * 2
    }
    run_with_some_right_drafts(rig, scripts, lose_workers_at=30)
    assert [request.token_ids for request in scripts] == list(scripts.values())
    assert 0 < rig.stats.accepted_tokens < rig.stats.draft_tokens
    if "num_pages" in limit:
        assert rig.stats.preemptions > 0 and rig.stats.prefix_cache_hits > 0


def test_a_follow_up_starts_from_a_state_that_was_stored_among_drafts(model):
    parts, rig = PROMPTS[1], Rig(model, None, CUTS)
    script = script_for(model, parts, 24)
    for num_tokens in range(16, 20):  # the last page ends at each place within a step
        first = rig.add(*parts, max_tokens=num_tokens, cache_salt=str(num_tokens))
        run_with_some_right_drafts(rig, {first: script})
        rig.logits.clear()
        second = rig.add(*parts, max_tokens=1, cache_salt=str(num_tokens))
        second.token_ids += [*output(first), 7, 8]
        second.num_prompt_tokens = len(second.token_ids)
        rig.run()
        assert len(first.token_ids) - second.num_cached_tokens < 2 * rig.scheduler.config.page_size
        assert_same(rig.logits[0], oracle_for(model).forward(parts, [*output(first), 7, 8])[0][-1:])


@pytest.mark.parametrize("lengths", [[9], slow(range(PAGE_SIZE))], ids=["one", "every"])
def test_a_follow_up_although_the_template_drops_the_opening_of_an_answer(copy, lengths):
    """Qwen3.5's ends a prompt with an empty thought of four tokens, which a past turn lacks."""
    template = copy / "chat_template.jinja"
    template.write_text(template.read_text().replace("%}a:{%", "%}a:(--){%"))
    options = {"page_size": PAGE_SIZE, "prompt_lookup": True, "max_copy_length": 16}
    rig, cold = Rig(copy, None, CUTS, **options), Rig(copy, enable_prefix_caching=False)
    for length in lengths:
        messages, history = [message(WIDE, "?" * (30 + length))], 0
        for _ in range(3):
            turn = {"messages": messages, "max_tokens": 20, "cache_salt": str(length)}
            request = rig.add(**turn)
            rig.run()
            assert history - request.num_cached_tokens < 2 * PAGE_SIZE
            assert output(request) == cold.answer(**turn)
            history = request.num_prompt_tokens
            assert request.token_ids[history - 3] == request.token_ids[history - 2], "the dashes"
            messages = [*messages, message("It is a cat.", role="assistant"), message("Why?")]


def test_a_warmup_on_one_state_leaves_the_answers_alone(model):
    rig = Rig(model, None, CUTS, max_num_batched_tokens=12, max_num_seqs=4, num_states=1)
    for batch in make_warmup_batches(rig.plan.scheduler_config, [1, 4]):
        rig.pipeline.run(batch)
    oracle_for(model).assert_greedy(PROMPTS[0], 24, rig.answer(*PROMPTS[0], max_tokens=24))


def first_logits(model, *parts):
    rig = Rig(model, None)
    rig.answer(*parts, max_tokens=4)
    return rig.logits[0], rig.draft_logits[0]


@pytest.mark.parametrize(
    ("prefix", "config"),
    [
        ("model.language_model.language_model.", {}),
        ("model.", {"architectures": ["Qwen3_5ForCausalLM"]}),
        ("model.language_model.", {"language_model_only": True}),
        ("model.", "text_config"),
        ("model.language_model.", "text_config"),
    ],
    ids=str,
)
def test_each_published_naming_with_or_without_the_tower(model, copy, prefix, config):
    tensors = load_file(copy / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if not config or ".visual." not in name}
    renamed = {name.replace("model.language_model.", prefix): t for name, t in kept.items()}
    save_file(renamed, copy / "model.safetensors")
    raw = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(
        json.dumps(raw[config] if config in tuple(raw) else raw | config)
    )
    if config:
        (copy / "processor_config.json").unlink()
    assert_same(first_logits(copy, "Hi"), first_logits(model, "Hi"))


def test_fused_delta_layers_give_the_same_bits(model, monkeypatch):
    fused, asked = first_logits(model, "Hi"), []
    monkeypatch.setattr(
        CpuBackend, "fuse_delta_layers", lambda _, each, pool: asked.append(len(each))
    )
    assert all(map(torch.equal, first_logits(model, "Hi"), fused))
    assert asked == [3, 3]


def test_the_head_drafts_with_tied_embeddings(tmp_path):
    model = write_qwen3_5(tmp_path, tied=True)
    assert "lm_head.weight" not in load_file(model / "model.safetensors")
    logits, _ = first_logits(model, "Hi")
    assert_same(logits, oracle_for(model).forward(("Hi",))[0][-1:])


@pytest.mark.parametrize("name", ["gptq", slow("awq"), slow("W4A16")])
def test_quantised_layers_beside_those_that_publishers_leave_alone(model_of, tmp_path, name):
    skip = re.compile(r"embed|lm_head|gate\.|in_proj_[ab]|^mtp")
    folders = write_quantized(model_of("qwen3_5_moe_text"), tmp_path, formats(8)[name], skip)
    stored = load_file(folders[0] / "model.safetensors")
    assert not any(
        name.endswith(("in_proj_qkv.weight", "3.self_attn.q_proj.weight")) for name in stored
    )
    logits = first_logits(folders[0], "Hi")
    assert_same(logits, first_logits(folders[1], "Hi"))
    assert_same(logits[0], oracle_for(folders[1]).forward(("Hi",))[0][-1:])


def test_int8_gives_the_same_bits_with_and_without_drafts(model):
    int8 = PipelinePlan.build(Settings(model=str(model), quantization="int8")).device_config
    plain, drafting = (Rig(model, drafter, CUTS, device_config=int8) for drafter in ("none", None))
    script = plain.add(*PROMPTS[1])
    plain.run()
    run_with_some_right_drafts(drafting, {drafting.add(*PROMPTS[1]): script.token_ids})
    assert drafting.stats.accepted_tokens > 0
    assert torch.equal(drafting.logits[-1][-1], plain.logits[-1][0])
    exact = oracle_for(model).forward(PROMPTS[1])[0][-1:]
    assert 0.99 < torch.cosine_similarity(plain.logits[0], exact) < 1 - 1e-6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_value_heads": 3}, "3 value heads cannot share 2 key heads"),
        ({"linear_conv_kernel_dim": 0}, "kernel_size is 0"),
        ({"layer_types": ["linear_attention"] * 8}, "no layer of type 'full_attention'"),
        ({"layer_types": ["sliding_attention"] * 8}, "'sliding_attention' are not supported"),
        ({"head_dim": 18}, "cannot rotate 7 of 18 dimensions"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_its_cause(copy, changes, cause):
    edit_json(copy / "config.json", "text_config", **changes)
    with pytest.raises(CheckpointError, match=cause):
        PipelinePlan.build(Settings(model=str(copy)))
