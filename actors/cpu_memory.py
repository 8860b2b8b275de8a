"""Sizes the KV cache and the encoder cache on CPUs, from the model and the free memory."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from eyrie.actors.plan import CPU_ENCODER_CACHE_BYTES, CPU_KV_BYTES, PipelinePlan
from eyrie.cluster.errors import StartupError
from eyrie.cluster.gpu_memory import gib
from eyrie.cluster.placement import WorkerGroup
from eyrie.cluster.settings import Settings

_UTILIZATION = 0.9
_FRONT_END_BYTES = 3 << 29  # for open requests, and for decoding their images
_MAX_IMAGE_EMBEDDINGS = 16_384  # the limit of Qwen-VL's processor; the others allow fewer
_ENCODING_FACTOR = 4  # an encoder's working memory, as a multiple of its output's size


@dataclass(frozen=True)
class HostMemory:
    """One node's memory, after this replica's workers on it have loaded their weights."""

    workers: WorkerGroup
    total_bytes: int
    free_bytes: int
    own_bytes: int  # the memory that those workers use
    num_replicas: int = 1  # the replicas that may come to share the node

    @property
    def room(self) -> int:
        """The bytes for caches. Other replicas may not have loaded yet, or filled their caches."""
        share = self.total_bytes // self.num_replicas - self.own_bytes
        room = min(share, self.free_bytes // self.num_replicas)
        return int(_UTILIZATION * room) - _FRONT_END_BYTES

    @property
    def spare_bytes(self) -> int:
        """The default sizes keep no margin, so that they work on a machine too small for one."""
        return self.free_bytes // self.num_replicas

    @property
    def default_kv_bytes(self) -> int:
        return min(CPU_KV_BYTES, self.spare_bytes // 3)


def fit_caches(plan: PipelinePlan, hosts: Sequence[HostMemory], settings: Settings) -> PipelinePlan:
    """Size both caches for the longest request that every node can hold, unless a flag sets one.

    A small model's caches are rounded up to the default sizes, so that they hold many requests.
    """
    vision, scheduler_config = plan.vision_model(), plan.scheduler_config
    embedding_bytes = vision.embedding_size * plan.device_config.dtype.itemsize if vision else 0

    num_states = scheduler_config.num_states
    if not settings.kv_cache_memory_bytes:
        rooms = {host.workers: max(host.room, host.default_kv_bytes) for host in hosts}
        num_states = plan.count_states(rooms, settings.max_model_len)

    def kv_bytes(num_pages: int, workers: WorkerGroup) -> int:
        return num_pages * plan.page_bytes(workers) + num_states * plan.state_bytes(workers)

    def pages_for(num_tokens: int) -> int:
        if settings.kv_cache_memory_bytes:
            return scheduler_config.num_pages
        return scheduler_config.pages_needed(settings.max_model_len or num_tokens)

    def image_bytes(num_tokens: int) -> int:
        return min(num_tokens, _MAX_IMAGE_EMBEDDINGS) * embedding_bytes

    def is_too_long(num_tokens: int) -> bool:
        cache_bytes = settings.encoder_cache_memory_bytes or image_bytes(num_tokens)
        encoder_bytes = cache_bytes + _ENCODING_FACTOR * image_bytes(num_tokens)
        return any(
            kv_bytes(pages_for(num_tokens), host.workers)
            + encoder_bytes * sum(worker.role == "encoder" for worker in host.workers)
            > host.room
            for host in hosts
        )

    longest = settings.max_model_len or plan.target.spec.max_positions
    num_tokens = bisect_right(range(1, longest + 1), False, key=is_too_long)
    num_pages = pages_for(num_tokens)
    if settings.max_model_len and not settings.kv_cache_memory_bytes:
        for host in hosts:
            _check_fits(host, kv_bytes(num_pages, host.workers), longest)

    spare_bytes = min(host.spare_bytes for host in hosts)
    if not settings.kv_cache_memory_bytes:
        default_bytes = min(host.default_kv_bytes for host in hosts)
        num_pages = max(num_pages, default_bytes // plan.page_bytes(plan.addresses))
    cache_bytes = settings.encoder_cache_memory_bytes or max(
        image_bytes(num_tokens), min(CPU_ENCODER_CACHE_BYTES, spare_bytes // 12)
    )
    scheduler_config = replace(
        scheduler_config,
        num_pages=num_pages,
        num_states=num_states,
        encoder_cache_bytes=cache_bytes,
    )
    return replace(
        plan,
        scheduler_config=scheduler_config,
        max_model_len=min(longest, scheduler_config.max_request_tokens),
    )


def _check_fits(host: HostMemory, kv_bytes: int, max_model_len: int) -> None:
    if kv_bytes > host.free_bytes:
        raise StartupError(
            f"--max-model-len {max_model_len} needs {gib(kv_bytes)} of KV cache for "
            f"{', '.join(map(str, host.workers))}, but their weights leave {gib(host.free_bytes)} "
            f"of {gib(host.total_bytes)} free; lower it, or add nodes and --pipeline-parallel-size"
        )
