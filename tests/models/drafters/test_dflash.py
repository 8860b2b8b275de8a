"""DFlash in the real scheduler and workers. A broken drafter still gives the right text."""

import asyncio
import json
import re

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.actors.warmup import warm_up
from eyrie.cluster.settings import Settings
from eyrie.models import sampling
from eyrie.models.device import PADDED_SIZES, DeviceConfig
from eyrie.models.drafters import dflash
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange
from tests.kit import tiny
from tests.kit.dflash import BLOCK_SIZE, PlainDFlash
from tests.kit.families import VISION, WRITERS
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import HOT, Rig, output
from tests.kit.tiny import TALL, WIDE


@pytest.fixture(scope="module")
def plain():
    return PlainDFlash()


@pytest.fixture(scope="module")
def folder(plain, tmp_path_factory):
    return plain.write_zlab(tmp_path_factory.mktemp("dflash"))


def assert_drafts_as_the_oracle_does(rig, plain, model, prompts):
    """Every block that the drafter has run. `prompts` has the parts of each finished request."""
    oracle, rows, expected = oracle_for(model), torch.cat(rig.draft_logits), []
    texts = {
        request.id: (oracle.forward(parts, output(request))[1], request.token_ids)
        for request, parts in prompts.items()
    }
    for block in rig.blocks:
        for request_id, span, num_valid, count in zip(
            block.request_ids, block.spans, block.num_valid, block.num_proposals, strict=True
        ):
            hidden_states, token_ids = texts[request_id]
            if count:
                known = token_ids[: span.start + num_valid + 1]
                expected.append(plain.draft(oracle, hidden_states, known)[:count])
    assert_same(rows, torch.cat(expected))


@pytest.mark.parametrize(
    ("family", "window"), [("qwen3_vl", None), ("qwen3_vl", 7), ("mistral", 5)], ids=str
)
def test_drafts_after_acceptance_rejection_a_prefix_hit_and_a_preemption(
    model_of, tmp_path, family, window
):
    """Qwen3-VL has M-RoPE and deepstack. Mistral frees the pages behind its window."""
    model, plain = model_of(family), PlainDFlash(window)
    first, other = ((WIDE,), (TALL,)) if family in VISION else (("Hello there",), ("Good day",))
    num_pages = 22 if family in VISION else 10
    rig = Rig(
        model,
        plain.write_zlab(tmp_path),
        [2, 5],
        num_devices=2,
        num_pages=num_pages,
        max_num_batched_tokens=12,
    )
    prompts = {}
    later = [(*first, "What was"), (*other, "Who"), ("Hi",)]
    for batch, max_tokens in ([(*first, "What is")], 3), (later, 28):
        for parts in batch:
            prompts[rig.add(*parts, seed=len(prompts), max_tokens=max_tokens, **HOT)] = parts
        rig.run()

    assert rig.stats.prefix_cache_hits and rig.stats.preemptions
    accepted = {
        n - 1 for b in rig.blocks for s, n in zip(b.spans, b.num_valid, strict=True) if n < s.length
    }
    assert len(accepted) >= 3, "drafts are rejected at several places"
    assert_drafts_as_the_oracle_does(rig, plain, model, prompts)
    undrafted = Rig(model)
    for seed, (request, parts) in enumerate(prompts.items()):
        options = HOT | {"seed": seed, "max_tokens": request.max_tokens}
        assert output(request) == undrafted.answer(*parts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", WRITERS)
def test_every_family_can_be_the_target(model_of, plain, folder, family):
    model, parts = model_of(family), (WIDE, "What?") if family in VISION else ("Hello",)
    rig = Rig(model, folder, max_num_batched_tokens=9)
    request = rig.add(*parts, seed=1, **HOT)
    rig.run()
    assert_drafts_as_the_oracle_does(rig, plain, model, {request: parts})


def test_each_format_treats_gemmas_scale_and_cap_as_its_trainer_does(
    model_of, plain, folder, tmp_path
):
    model, parts = model_of("gemma4"), (WIDE, "What?")
    oracle = oracle_for(model)
    hidden_states, cap = oracle.forward(parts)[1], oracle.decoder.config.final_logit_softcapping
    for drafter, is_zlab in (folder, True), (plain.write_speculators(tmp_path), False):
        rig = Rig(model, drafter)
        request = rig.add(*parts)
        while not request.drafts:
            rig.step()
        logits = plain.draft(oracle, hidden_states, request.token_ids, scales_embeddings=is_zlab)
        assert_same(rig.draft_logits[0], logits if is_zlab else cap * torch.tanh(logits / cap))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_each_draft_has_the_noise_of_the_position_that_will_verify_it(
    text_model, folder, dtype, monkeypatch
):
    monkeypatch.setattr(dflash, "_MAX_LOGIT_ROWS", 3)
    rig = Rig(text_model, folder, device_config=DeviceConfig.on_cpu(dtype))
    requests = [
        rig.add(str(n), seed=n, top_k=20, max_tokens=max_tokens, **HOT)
        for n, max_tokens in enumerate([4, 2, 9])
    ]
    rig.step()
    assert [len(request.drafts) for request in requests] == [2, 0, 4]
    metadata = [
        sampling.SamplingMetadata(
            range(len(r.token_ids), len(r.token_ids) + len(r.drafts)), 2.0, 1.0, 20, seed
        )
        for seed, r in enumerate(requests)
    ]
    expected = sampling.sample(torch.cat(rig.draft_logits), metadata)
    assert [request.drafts for request in requests] == expected


@pytest.mark.parametrize("draft_length", [1, 4])
@pytest.mark.parametrize("num_prompt_tokens", [50, 61, 63])
def test_a_whole_block_has_slots_at_any_draft_length_up_to_the_contexts_end(
    tmp_path, plain, folder, draft_length, num_prompt_tokens
):
    model = tiny.write_llama(tmp_path, max_position_embeddings=64)
    parts, pages = ("x" * (num_prompt_tokens - 6),), {"num_pages": 64 + BLOCK_SIZE, "page_size": 1}
    rig = Rig(model, folder, num_speculative_tokens=draft_length, **pages)
    request = rig.add(*parts, max_tokens=None, ignore_eos=True)
    rig.run()
    assert len(request.token_ids) == 64
    if num_prompt_tokens < 63:
        assert_drafts_as_the_oracle_does(rig, plain, model, {request: parts})


def test_the_adaptive_draft_length_changes_no_draft(text_model, plain, folder):
    rig = Rig(text_model, folder, adaptive_draft_length=True)
    lengths = iter([4, 0, 1, 0, 0, 3, 2] * 10)
    rig.scheduler.draft_length_controller.choose = lambda *_, **__: next(lengths)
    request = rig.add("Hi", seed=1, **HOT)
    rig.run()
    assert {block.num_proposals[0] for block in rig.blocks} >= {0, 1, 4}
    assert_drafts_as_the_oracle_does(rig, plain, text_model, {request: ("Hi",)})


def test_a_warmup_has_room_for_its_blocks(text_model, folder):
    rig = Rig(text_model, folder, max_num_batched_tokens=4, max_num_seqs=2)
    asyncio.run(warm_up(rig.pipeline, rig.plan.scheduler_config, PADDED_SIZES))
    assert {block.num_proposals[0] for block in rig.blocks} == {1, 2, 3, 4}


def draw(model, **values):
    return PipelinePlan.build(Settings.parse({"model": str(model)} | values))


def test_each_way_to_name_one(text_model, plain, folder, tmp_path):
    spelling = {"method": "dflash", "model": str(folder), "num_speculative_tokens": 2}
    fixed = draw(text_model, speculative_config=json.dumps(spelling)).scheduler_config
    assert (fixed.num_speculative_tokens, fixed.adaptive_draft_length) == (2, False)

    plan = draw(plain.write_speculators(tmp_path, text_model, sample_from_anchor=True))
    assert (plan.target.checkpoint.name, plan.drafter.name) == (str(text_model), str(tmp_path))
    chosen = plan.scheduler_config
    assert (chosen.num_speculative_tokens, chosen.adaptive_draft_length) == (BLOCK_SIZE, True)
    assert fixed.min_draft_slots == chosen.min_draft_slots == BLOCK_SIZE

    with pytest.raises(CheckpointError, match="it is a drafter; name its target"):
        draw(folder)
    with pytest.raises(CheckpointError, match=r"is 5, but a block of .* holds 4 drafts"):
        draw(text_model, drafter=str(folder), num_speculative_tokens=5)


@pytest.mark.parametrize(
    ("nested", "window", "is_bidirectional"),
    [
        ({"use_swa": True, "swa_window_size": 9}, 9, True),
        ({"use_swa": True, "swa_window_size": 9, "causal": True}, 9, False),
        ({"causal": True}, None, False),
    ],
    ids=str,
)
def test_vllms_keys_for_the_mask(text_model, plain, tmp_path, nested, window, is_bidirectional):
    plan = draw(text_model, drafter=str(plain.write_zlab(tmp_path, nested=nested)))
    caches = plan.drafter.drafter_config.spec.decoder.caches
    masks = {(cache.attention_range, cache.is_bidirectional) for cache in caches}
    assert masks == {(AttentionRange(window), is_bidirectional)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "of the kind DFlash2"),
        ({"architectures": ["Qwen3DSparkModel"], "dflash_config": None}, "of the kind DSpark"),
        ({"nested": {"projector_type": "domino"}}, "of the kind Domino"),
        ({"nested": {"attention_value_scale": 0.6}}, "sets attention_value_scale, which plain"),
        ({"tensors": {"markov_head.weight": torch.ones(2)}}, "has the tensor markov_head.weight"),
        ({"nested": {"target_layer_ids": [0, 3, 8]}}, "[1, 4, 9], which must be distinct and"),
        ({"nested": {"target_layer_ids": [3, 0, 6]}}, "[3, 0, 6], which do not ascend"),
        ({"nested": {"target_layer_ids": [0, 3]}}, "[32, 96], but config.json implies [32, 64]"),
        ({"nested": {"mask_token_id": None}}, "mask_token_id: Input should be a valid integer"),
        ({"nested": {"mask_token_id": 304}}, "is 304, but its vocabulary has 304 tokens"),
        ({"block_size": 1}, "its block_size is 1, which holds no draft"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding layers, but no sliding_window"),
        ({"hidden_act": "gelu"}, "activation 'gelu' is not supported"),
        ({"hidden_size": 64}, "width 64, the target's are 32"),
    ],
    ids=range(14),
)
def test_a_drafter_that_does_not_fit(text_model, plain, tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        draw(text_model, drafter=str(plain.write_zlab(tmp_path, **changes)))


@pytest.mark.parametrize("kind", ["P-EAGLE", "DFlash2", "DSpark", "XPress"])
def test_the_speculators_packages_other_kinds_are_refused_by_name(
    text_model, plain, tmp_path, kind
):
    own = kind.replace("-", "").lower()
    drafter = plain.write_speculators(tmp_path, text_model, speculators_model_type=own)
    for names in {"model": drafter}, {"model": text_model, "drafter": str(drafter)}:
        with pytest.raises(CheckpointError, match=f"of the kind {kind}, which is not supported"):
            draw(**names)


def test_a_separate_mask_embedding_is_refused(text_model, plain, tmp_path):
    (plain.write_zlab(tmp_path) / "mask_embedding.pt").touch()
    with pytest.raises(CheckpointError, match=r"its own mask_embedding\.pt"):
        draw(text_model, drafter=str(tmp_path))
