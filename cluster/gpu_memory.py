"""Works out how many KV pages fit in the GPU memory that the workers leave free."""

from dataclasses import dataclass

from eyrie.cluster.errors import StartupError
from eyrie.cluster.placement import WorkerGroup
from eyrie.cluster.settings import Settings

_MAX_PAGES = 2**20  # a small model on a large GPU could have more than are worth tracking
WAYS_TO_FIT = (
    "--pipeline-parallel-size, even the stages out with --stage-layers, round 16-bit "
    "weights with --quantization int8, or use a quantised checkpoint"
)


@dataclass(frozen=True)
class GpuMemory:
    """One GPU at one moment. `used_bytes` counts every process on it, including other programs."""

    workers: WorkerGroup
    total_bytes: int
    used_bytes: int

    def room(self, utilization: float) -> int:
        return int(utilization * self.total_bytes) - self.used_bytes

    def __str__(self) -> str:
        return f"the {gib(self.total_bytes)} GPU of {', '.join(map(str, self.workers))}"


def check_weights_fit(
    gpu: GpuMemory, weight_bytes: int, model_bytes: int, settings: Settings
) -> None:
    """Call it before the weights are downloaded, which can take hours."""
    share = 1.0 if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
    if weight_bytes > gpu.room(share):
        raise StartupError(
            f"{gpu} cannot hold their {gib(weight_bytes)} of weights, of the model's "
            f"{gib(model_bytes)}: {gib(share * gpu.total_bytes)} may be used, and "
            f"{gib(gpu.used_bytes)} already is; use more GPUs and a larger "
            f"--tensor-parallel-size or {WAYS_TO_FIT}"
        )


def count_pages(
    gpu: GpuMemory,
    page_bytes: int,
    reserved_bytes: int,
    min_pages: int,
    settings: Settings,
    states_bytes: int = 0,
) -> int:
    """`gpu` was measured after warm-up. `reserved_bytes` are yet to be allocated.

    `states_bytes` are the part of the cache that recurrent states take.
    """
    asked, utilization = settings.kv_cache_memory_bytes, settings.gpu_memory_utilization
    taken = f"weights, working memory and other programs take {gib(gpu.used_bytes)}"
    if reserved_bytes:
        taken += f", and the encoder cache {gib(reserved_bytes)}"
    room = gpu.room(1.0 if asked else utilization) - reserved_bytes
    if asked and (page_bytes or states_bytes):
        if asked > room:
            raise StartupError(
                f"--kv-cache-memory-bytes is {asked}, but {gpu} has room for {max(room, 0)}: "
                f"{taken}"
            )
        return max(0, asked - states_bytes) // page_bytes if page_bytes else _MAX_PAGES
    if room < (needed := min_pages * page_bytes + states_bytes):
        raise StartupError(
            f"{gpu} is too small: --gpu-memory-utilization {utilization} allows "
            f"{gib(utilization * gpu.total_bytes)}; {taken}; and one request's KV needs "
            f"{gib(needed)}. Raise it, lower --max-model-len or "
            "--max-num-batched-tokens, or use more GPUs with --pipeline-parallel-size or "
            "--tensor-parallel-size"
        )
    return min((room - states_bytes) // page_bytes, _MAX_PAGES) if page_bytes else _MAX_PAGES


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
