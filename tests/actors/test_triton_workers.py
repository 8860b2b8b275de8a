"""The workers on Triton's kernels and on CUDA graphs' padded steps, against transformers."""

import pytest
import torch

from tests.kit import tiny
from tests.kit.dflash import PlainDFlash
from tests.kit.families import EXPERTS, QWEN3_5, VISION, WRITERS, write_inkling, write_qwen3_5
from tests.kit.gemma4 import (
    EVERY_PART,
    FULL,
    SLIDING,
    PlainAssistant,
    write_assistant,
    write_gemma4,
)
from tests.kit.mtp import PlainMtp, PlainMtpHead
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, Scripted, output
from tests.kit.tiny import WIDE
from tests.kit.triton_device import GRAPHED, TRITON

# Between them these have every kind of attention, QK-norm, position and router, and deepstack.
IN_CI = ["inkling_text", "llama4_text", "mistral4", "qwen3_vl"]


@pytest.fixture(autouse=True)
def exact_convolutions():
    """cuDNN would round float32 to TF32."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.mark.parametrize(
    "family", [f if f in IN_CI else pytest.param(f, marks=pytest.mark.gpu) for f in WRITERS]
)
def test_logits_and_aux_hidden_states(model_of, family):
    model, parts = model_of(family), (WIDE,) if family in VISION else ("Hello",)
    rig = Rig(model, Scripted([]), [3], device_config=GRAPHED)
    answer = rig.answer(*parts, max_tokens=2, ignore_eos=True)
    logits, hidden_states = oracle_for(model).forward(parts, answer[:-1])
    assert_same(torch.cat(rig.logits).cpu(), logits[-2:])
    assert_same(
        rig.valid_aux_hidden_states().cpu(),
        torch.cat([hidden_states[layer] for layer in (2, 4, 5)], -1),
    )


@pytest.mark.parametrize(
    "device_config",
    [pytest.param(TRITON, marks=pytest.mark.gpu), GRAPHED],
    ids=["eager", "replayed"],
)
def test_drafts_and_text_of_a_batch(tmp_path, device_config):
    model = tiny.write_llama(tmp_path / "target", num_hidden_layers=2)
    window = {"layer_types": ["sliding_attention"], "sliding_window": 3}
    drafter = tiny.write_drafter(tmp_path / "drafter", aux_layer_ids=(0, 1, 2), layer=window)
    rig, oracle = Rig(model, drafter, device_config=device_config), oracle_for(model)
    plain, prompts = PlainEagle3(drafter, oracle), ["A", "Hi", "Yes"]
    requests = [rig.add(prompt, max_tokens=7) for prompt in prompts]
    for _ in range(2):  # the second step replays what the first recorded
        rig.step()
        for prompt, request in zip(prompts, requests, strict=True):
            hidden_states = oracle.forward((prompt,), output(request))[1]
            logits = plain.draft(hidden_states, request.token_ids, 3)
            assert request.drafts == plain.target_ids[logits.argmax(-1)].tolist()
    rig.step()
    for prompt, request in zip(prompts, requests, strict=True):
        oracle.assert_greedy((prompt,), 3, output(request)[:3])


@pytest.mark.parametrize("num_steps", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_dflash_drafts_of_a_batch(tmp_path, num_steps):
    model = tiny.write_llama(tmp_path / "target", num_hidden_layers=1)
    plain = PlainDFlash(aux_layer_ids=(1,), num_layers=1)
    rig = Rig(model, plain.write_zlab(tmp_path / "drafter"), device_config=GRAPHED)
    oracle, prompts = oracle_for(model), [("A",), ("Yes",)]
    requests = [rig.add(*parts) for parts in prompts]
    for _ in range(num_steps):
        rig.step()
        expected = [
            plain.draft(oracle, oracle.forward(parts, output(request))[1], request.token_ids)
            for parts, request in zip(prompts, requests, strict=True)
        ]
        assert_same(rig.draft_logits[-1].cpu(), torch.cat(expected))


def test_two_shards_sum_inside_the_padded_step(tmp_path):
    model = tiny.write_text_model(tmp_path, "qwen3_moe", **EXPERTS, num_hidden_layers=1)
    # These shards are threads that read each other's tensors, which a real graph cannot capture.
    rig = Rig(model, num_shards=2, device_config=TRITON if TRITON.is_cuda else GRAPHED)
    answer = rig.answer("A", max_tokens=2, ignore_eos=True)
    assert_same(torch.cat(rig.logits).cpu(), oracle_for(model).forward(("A",), answer[:-1])[0][-2:])


def test_mtp_drafts_of_a_batch(tmp_path):
    layers = {"num_hidden_layers": 1, "local_layer_ids": [], "mlp_layer_types": ["dense"]}
    model = write_inkling(tmp_path, **layers)
    rig, oracle = Rig(model, None, device_config=GRAPHED), oracle_for(model)
    plain, prompts = PlainMtp(oracle.model), [("A",), ("Yes",)]
    requests = [rig.add(*parts) for parts in prompts]
    for _ in range(2):
        rig.step()
        expected = [
            plain.draft(oracle, p, output(r), 3) for p, r in zip(prompts, requests, strict=True)
        ]
        assert_same(torch.stack(rig.draft_logits[-3:], 1).cpu(), torch.stack(expected))


def test_recurrent_states_after_an_accepted_draft_and_the_mtp_head(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = write_qwen3_5(tmp_path, "qwen3_5_text", QWEN3_5 | layers | heads)
    rig = Rig(model, None, [1], device_config=GRAPHED, num_speculative_tokens=2)
    oracle, request = oracle_for(model), rig.add("A")
    answer = oracle.greedy(("A",), 4)[0]
    for drafts in [answer[1], answer[2] ^ 1], [answer[3] ^ 1], []:
        rig.step()
        request.drafts = drafts
    assert output(request) == answer
    assert_same(rig.logits[-1][0].cpu(), oracle.forward(("A",), answer[:-1])[0][-1])
    expected = PlainMtpHead(oracle).draft(("A",), answer, 2)
    assert_same(torch.cat(rig.draft_logits[-2:]).cpu(), expected)


@pytest.mark.slow
def test_an_assistants_drafts_after_bidirectional_images(tmp_path):
    shared = {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, FULL],
        "num_kv_shared_layers": 1,
    }
    model = write_gemma4(tmp_path / "target", **EVERY_PART | shared)
    assistant, parts = write_assistant(tmp_path / "assistant", model), (WIDE,)
    rig, oracle = Rig(model, assistant, [], device_config=GRAPHED), oracle_for(model)
    answer = rig.answer(*parts, max_tokens=4, ignore_eos=True)
    assert_same(rig.logits[0].cpu(), oracle.forward(parts)[0][-1:])
    expected = PlainAssistant(assistant, oracle).draft(parts, answer[:1], 2)
    assert_same(torch.cat(rig.draft_logits[:2]).cpu(), expected)
