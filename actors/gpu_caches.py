"""Sizes the KV cache on GPUs, from the memory that the warmed-up workers leave free."""

from collections.abc import Sequence

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.gpu_memory import GpuMemory, count_pages
from eyrie.cluster.settings import Settings


def fit_to_gpus(plan: PipelinePlan, gpus: Sequence[GpuMemory], settings: Settings) -> PipelinePlan:
    """Page ids and state slots hold on every worker, so the fullest GPU sets their numbers."""

    def reserved_bytes(gpu: GpuMemory) -> int:
        num_encoders = sum(address.role == "encoder" for address in gpu.workers)
        return num_encoders * plan.scheduler_config.encoder_cache_bytes

    def room(gpu: GpuMemory) -> int:
        free = gpu.room(settings.gpu_memory_utilization) - reserved_bytes(gpu)
        return settings.kv_cache_memory_bytes or free

    num_states = plan.count_states({gpu.workers: room(gpu) for gpu in gpus}, settings.max_model_len)
    num_pages = min(
        count_pages(
            gpu,
            plan.page_bytes(gpu.workers),
            states_bytes=num_states * plan.state_bytes(gpu.workers),
            reserved_bytes=reserved_bytes(gpu),
            min_pages=plan.scheduler_config.pages_needed(settings.max_model_len or 2),
            settings=settings,
        )
        for gpu in gpus
    )
    return plan.with_cache(num_pages, num_states).checked_against(settings)
