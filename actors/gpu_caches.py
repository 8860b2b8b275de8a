"""Shares out the GPUs' memory: to the encoders before they load, and the rest to the KV cache."""

from collections.abc import Sequence
from dataclasses import replace

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.gpu_memory import GpuMemory, count_pages
from eyrie.cluster.settings import Settings

# An encoder's working memory for each embedding, in values of its dtype. Qwen3-VL-8B's tower holds
# about 107,000 at once, and Qwen2.5-VL-7B's about 93,000.
_ENCODING_VALUES = 1 << 17
_MIN_SPARE_BYTES = 1 << 30  # with less, images would show too little


def fit_encoders(plan: PipelinePlan, gpus: Sequence[GpuMemory], settings: Settings) -> PipelinePlan:
    """Encoding gets at most a quarter of what the weights leave, and the encoder cache a twelfth.

    `gpus` were measured before loading. Beside a fixed KV cache, encoding gets three quarters.
    """

    def spare_bytes(gpu: GpuMemory) -> int:
        kv_bytes = settings.kv_cache_memory_bytes
        room = gpu.room(1.0) - kv_bytes if kv_bytes else gpu.room(settings.gpu_memory_utilization)
        return (room - plan.weight_bytes(gpu.workers)) // _count_encoders(gpu)

    spares = [spare_bytes(gpu) for gpu in gpus if _count_encoders(gpu)]
    if not spares:
        return plan
    spare = max(min(spares), _MIN_SPARE_BYTES)
    default_cache_bytes = min(plan.scheduler_config.encoder_cache_bytes, spare // 12)
    cache_bytes = settings.encoder_cache_memory_bytes or default_cache_bytes
    encoding_bytes = spare * (3 if settings.kv_cache_memory_bytes else 1) // 4
    embedding_bytes = _ENCODING_VALUES * plan.device_config.dtype.itemsize
    return replace(
        plan,
        scheduler_config=replace(plan.scheduler_config, encoder_cache_bytes=cache_bytes),
        max_encodable_embeddings=encoding_bytes // embedding_bytes,
    )


def fit_to_gpus(plan: PipelinePlan, gpus: Sequence[GpuMemory], settings: Settings) -> PipelinePlan:
    """Page ids and state slots hold on every worker, so the fullest GPU sets their numbers."""

    def reserved_bytes(gpu: GpuMemory) -> int:
        return _count_encoders(gpu) * plan.scheduler_config.encoder_cache_bytes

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


def _count_encoders(gpu: GpuMemory) -> int:
    return sum(address.role == "encoder" for address in gpu.workers)
