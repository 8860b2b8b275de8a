"""What a pipeline on cards goes through before it serves."""

import asyncio

import pytest
import torch

from eyrie.actors.plan import Blueprint
from eyrie.actors.warmup import make_batches, rehearse
from eyrie.cluster.gpu_memory import CardMemory
from eyrie.cluster.scheduler.scheduler import Limits
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import ENCODER, Address
from eyrie.models.device import PADDED_SIZES
from tests.kit.oracle import oracle_for
from tests.kit.rig import Rig
from tests.kit.tiny import WIDE


def padded(count):
    return next((size for size in PADDED_SIZES if size >= count), None)


@pytest.mark.parametrize(("budget", "num_seqs"), [(2048, 64), (300, 50), (5, 64)])
def test_every_graph_that_serving_can_need_is_recorded(budget, num_seqs):
    limits = Limits(1, 16, 0, num_seqs, budget, num_speculative_tokens=3)
    batches = list(make_batches(limits, PADDED_SIZES))
    sizes = [sum(len(row.token_ids) for row in batch.rows) for batch in batches]
    assert sizes[0] == max(sizes) == budget
    assert set(map(padded, sizes)) == set(map(padded, range(1, budget + 1)))
    chains = {(padded(len(batch.rows)), batch.rows[0].num_proposals) for batch in batches}
    most_rows = min(budget, num_seqs)
    assert chains == {(padded(n + 1), k) for n in range(most_rows) for k in (1, 2, 3)}


def test_a_rehearsal_on_one_page_leaves_the_answers_alone(vision_model, drafter):
    rig = Rig(vision_model, drafter, [3], max_num_batched_tokens=24, max_num_seqs=4)
    limits, workers = rig.blueprint.limits, rig.pipeline.by_address.values()
    expected = Rig(vision_model, drafter, [3], max_num_batched_tokens=24)
    expected.answer(WIDE, "?")

    async def prepare():
        for num_pages in 1, limits.num_pages:
            for worker in workers:
                worker.resize_kv(num_pages)
            await rehearse(rig.pipeline, limits, PADDED_SIZES)

    asyncio.run(prepare())
    rig.draft_logits.clear()
    oracle_for(vision_model).assert_greedy((WIDE, "?"), 12, rig.answer(WIDE, "?"))
    torch.testing.assert_close(rig.draft_logits, expected.draft_logits)


def on_cards(model, num_gpus, **values):
    settings = Settings(model=str(model), pipeline_parallel_size=2, **values)
    return Blueprint.draw(settings, num_gpus), settings


def test_cards_get_bfloat16_graphs_and_larger_steps(text_model):
    blueprint, _ = on_cards(text_model, 1)
    assert (blueprint.placement.dtype, blueprint.placement.replay) == (torch.bfloat16, True)
    assert blueprint.limits.max_num_batched_tokens == 2048
    eager = on_cards(text_model, 1, enforce_eager=True, dtype="float16")[0].placement
    assert (eager.dtype, eager.replay) == (torch.float16, False)


def test_workers_on_a_card_share_its_budget_and_the_fullest_sets_the_pool(vision_model, drafter):
    values = {"drafter": str(drafter), "stage_layers": "2,6", "gpu_memory_utilization": 1}
    blueprint, settings = on_cards(vision_model, 2, encoder_cache_memory_bytes=8192, **values)
    layer = 16 * 2 * blueprint.target.spec.num_kv_heads * blueprint.target.spec.head_dim * 2
    first, last = 2 * layer, 6 * layer + 16 * blueprint.drafter.kv_width * 2
    assert [blueprint.page_bytes(card) for card in blueprint.cards] == [first, last]

    def fit(*free_bytes):
        pairs = zip(blueprint.cards, free_bytes, strict=True)
        cards = [CardMemory(card, 2**30, 2**30 - free) for card, free in pairs]
        fitted = blueprint.fitted_to(cards, settings)
        return fitted.limits.num_pages, fitted.max_model_len

    assert fit(100 * first + 8192, 100 * last) == (100, 512)
    assert fit(100 * first + 8191, 100 * last)[0] == 99
    assert fit(100 * first + 8192, 10 * last) == (10, 160 - 3)


@pytest.mark.parametrize("family", ["idefics3", "llama4", "qwen3_vl_moe", "mistral3"])
def test_weights_are_counted_before_they_are_loaded(model_of, family):
    blueprint, _ = on_cards(model_of(family), 1)
    network = oracle_for(model_of(family)).model
    held = sum(p.numel() for _, p in network.named_parameters(remove_duplicate=False))
    final_norm = blueprint.target.spec.width
    assert sum(map(blueprint.weight_bytes, blueprint.addresses)) == 2 * (held - final_norm)
    assert min(map(blueprint.weight_bytes, [ENCODER, Address("stage", 1)])) > 0
