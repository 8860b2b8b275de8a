"""What a pipeline on GPUs goes through before it serves."""

import asyncio

import pytest
import torch

from eyrie.actors.gpu_caches import fit_to_gpus
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.warmup import make_warmup_batches, warm_up
from eyrie.cluster.gpu_memory import GpuMemory
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, ENCODER, Address
from eyrie.models.device import PADDED_SIZES
from tests.kit.oracle import oracle_for
from tests.kit.rig import Rig, compare_fused_drafter
from tests.kit.tiny import WIDE


def padded(count):
    return next((size for size in PADDED_SIZES if size >= count), None)


@pytest.mark.parametrize(("budget", "num_seqs"), [(2048, 64), (300, 50), (5, 64)])
def test_every_graph_that_serving_can_need_is_recorded(budget, num_seqs):
    scheduler_config = SchedulerConfig(1, 16, 0, num_seqs, budget, num_speculative_tokens=3)
    batches = list(make_warmup_batches(scheduler_config, PADDED_SIZES))
    sizes = [sum(len(seq.token_ids) for seq in batch.seqs) for batch in batches]
    assert sizes[0] == max(sizes) == budget
    assert set(map(padded, sizes)) == set(map(padded, range(1, budget + 1)))
    chains = {(padded(len(batch.seqs)), batch.seqs[0].num_proposals) for batch in batches}
    max_seqs = min(budget, num_seqs)
    assert chains == {(padded(n + 1), k) for n in range(max_seqs) for k in (1, 2, 3)}


@pytest.mark.parametrize("block_size", [5, 16])
def test_every_graph_for_blocks_of_drafts_is_recorded(block_size):
    scheduler_config = SchedulerConfig(1, 16, 0, 64, 2048, 1, min_draft_slots=block_size)
    batches = make_warmup_batches(scheduler_config, PADDED_SIZES)
    recorded = {padded(block_size * len(batch.seqs)) for batch in batches}
    assert recorded == {padded(block_size * (n + 1)) for n in range(64)}


def test_a_warmup_on_one_page_leaves_the_answers_alone(vision_model, drafter):
    rig = Rig(vision_model, drafter, [3], max_num_batched_tokens=24, max_num_seqs=4)
    scheduler_config, workers = rig.plan.scheduler_config, rig.pipeline.by_address.values()
    expected = Rig(vision_model, drafter, [3], max_num_batched_tokens=24)
    expected.answer(WIDE, "?")

    async def prepare():
        for num_pages in 1, scheduler_config.num_pages:
            for worker in workers:
                worker.resize_kv(num_pages)
            await warm_up(rig.pipeline, scheduler_config, PADDED_SIZES)

    asyncio.run(prepare())
    compare_fused_drafter(rig.pipeline.by_address[DRAFTER].drafter)  # resizing made a new one
    oracle_for(vision_model).assert_greedy((WIDE, "?"), 12, rig.answer(WIDE, "?"))
    torch.testing.assert_close(rig.draft_logits, expected.draft_logits)


def on_gpus(model, num_gpus, **values):
    settings = Settings(model=str(model), pipeline_parallel_size=2, **values)
    return PipelinePlan.build(settings, num_gpus), settings


def test_gpus_get_bfloat16_graphs_and_larger_steps(text_model):
    plan, _ = on_gpus(text_model, 1)
    assert (plan.device_config.dtype, plan.device_config.cuda_graphs) == (torch.bfloat16, True)
    assert plan.scheduler_config.max_num_batched_tokens == 2048
    eager = on_gpus(text_model, 1, enforce_eager=True, dtype="float16")[0].device_config
    assert (eager.dtype, eager.cuda_graphs) == (torch.float16, False)


def test_workers_on_a_gpu_share_its_budget_and_the_fullest_sets_the_pool(vision_model, drafter):
    values = {"drafter": str(drafter), "stage_layers": "2,6", "gpu_memory_utilization": 1}
    plan, settings = on_gpus(vision_model, 2, encoder_cache_memory_bytes=8192, **values)
    heads = plan.target.spec.caches[0].heads
    layer = 16 * 2 * heads.num_kv_heads * heads.head_dim * 2
    first, last = 2 * layer, 6 * layer + 16 * plan.drafter.kv_size_per_token * 2
    assert [plan.page_bytes(gpu) for gpu in plan.gpus] == [first, last]

    def fit(*free_bytes):
        pairs = zip(plan.gpus, free_bytes, strict=True)
        gpus = [GpuMemory(gpu, 2**30, 2**30 - free) for gpu, free in pairs]
        fitted = fit_to_gpus(plan, gpus, settings)
        return fitted.scheduler_config.num_pages, fitted.max_model_len

    assert fit(100 * first + 8192, 100 * last) == (100, 512)
    assert fit(100 * first + 8191, 100 * last)[0] == 99
    assert fit(100 * first + 8192, 10 * last) == (10, 160 - 7)  # room for the longest draft


@pytest.mark.parametrize("asked", [None, 2**20])
def test_pages_and_recurrent_states_share_each_gpu(model_of, asked):
    """The first stage has no pages."""
    values = {"stage_layers": "3,5", "gpu_memory_utilization": 1, "kv_cache_memory_bytes": asked}
    plan, settings = on_gpus(model_of("qwen3_5_text"), 2, **values)
    assert plan.scheduler_config.num_states == 1, "for the warm-up"
    gpus = [GpuMemory(gpu, 2**30, 2**30 - 2**20) for gpu in plan.gpus]
    config = fit_to_gpus(plan, gpus, settings).scheduler_config
    states_bytes = config.num_states * plan.state_bytes(plan.gpus[1])
    assert 0.48 < states_bytes / 2**20 <= 0.5
    assert config.num_pages == (2**20 - states_bytes) // plan.page_bytes(plan.gpus[1])


@pytest.mark.parametrize("family", ["idefics3", "llama4", "qwen3_vl_moe", "mistral3"])
def test_weights_are_counted_before_they_are_loaded(model_of, family):
    plan, _ = on_gpus(model_of(family), 1)
    network = oracle_for(model_of(family)).model
    matrices = [p for _, p in network.named_parameters(remove_duplicate=False) if p.ndim > 1]
    table = network.get_input_embeddings().weight.numel()  # it stays in float32, so counts twice
    held = 2 * (sum(matrix.numel() for matrix in matrices) + table)
    assert 0.95 * held < plan.weight_bytes(plan.addresses) <= held  # it counts no convolution
    assert min(plan.weight_bytes([address]) for address in (ENCODER, Address("stage", 1))) > 0
