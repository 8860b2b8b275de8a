"""A worker's device, precision and choice of backend, and the operations on that device."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal, Self

import torch

from eyrie.models.errors import first_line
from eyrie.models.host_memory import Memory, measure_host
from eyrie.models.quantization.rounding import Quantization

PADDED_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)  # in tokens
_MIN_CAPABILITY = (8, 0)  # earlier GPUs lack bfloat16, and the shared memory for the kernels
_KV_CACHE_DTYPES = {
    "auto": None,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype  # of activations
    backend: Literal["reference", "cpu", "triton"] = "reference"
    cuda_graphs: bool = False  # for the Triton backend. On a CPU, batches are only padded.
    quantization: Quantization | None = None  # applied to 16-bit matrices as they are loaded
    kv_cache_dtype: torch.dtype | None = None  # if it is not that of the activations

    @classmethod
    def on_cpu(cls, dtype: str = "auto") -> Self:
        if dtype == "auto":
            return cls(torch.device("cpu"), torch.float32, "cpu")
        return cls(torch.device("cpu"), getattr(torch, dtype))

    @classmethod
    def on_gpu(cls, dtype: str = "auto", cuda_graphs: bool = True) -> Self:
        """On the first GPU that the process sees."""
        precision = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)
        backend: Literal["reference", "triton"] = "triton" if find_spec("triton") else "reference"
        return cls(torch.device("cuda", 0), precision, backend, cuda_graphs)

    @classmethod
    def for_serving(cls, device: torch.device) -> Self:
        return cls.on_cpu() if device.type == "cpu" else cls.on_gpu()

    def with_kv_cache_dtype(self, name: str) -> Self:
        return replace(self, kv_cache_dtype=_KV_CACHE_DTYPES[name])

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def kv_dtype(self) -> torch.dtype:
        """Of cached keys, values and latents. Whatever else a page holds has `dtype`."""
        return self.kv_cache_dtype or self.dtype

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_dtype.itemsize == 1

    @property
    def num_multiprocessors(self) -> int:
        """Triton's interpreter, which stands in for a GPU on a CPU, counts as one."""
        if not self.is_cuda:
            return 1
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def cache_bytes(self, size: int, activation_size: int) -> int:
        """The memory of `size` cached elements, of which `activation_size` are not KV."""
        kv_size = size - activation_size
        return kv_size * self.kv_dtype.itemsize + activation_size * self.dtype.itemsize

    def obstacle(self) -> str | None:
        """The reason why this process cannot use the device, or None if it can."""
        if not self.is_cuda:
            return None
        try:
            gpu = torch.cuda.get_device_properties(self.device)
        except (AssertionError, RuntimeError) as error:  # no CUDA in torch; no driver, or no GPU
            return first_line(error)
        if (gpu.major, gpu.minor) < _MIN_CAPABILITY:
            return f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, not 8.0 or more"
        return None

    def memory(self) -> Memory:
        """On a GPU, memory that torch has freed and keeps for reuse counts as used."""
        if not self.is_cuda:
            return measure_host()
        self.synchronize()
        free, total = torch.cuda.mem_get_info(self.device)
        return Memory(total, total - free)

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def limit_growth(self, num_bytes: int) -> None:
        """Cap this process's GPU memory, so that it is the one to run out, and not a neighbour."""
        if self.is_cuda:
            max_bytes = torch.cuda.memory_reserved(self.device) + num_bytes
            share = min(1.0, max_bytes / self.memory().total_bytes)
            torch.cuda.set_per_process_memory_fraction(share, self.device)

    def release_cached_memory(self) -> None:
        if self.is_cuda:
            gc.collect()
            torch.cuda.empty_cache()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)

    def indices(self, values: object) -> torch.Tensor:
        return self.send(torch.as_tensor(values, dtype=torch.int64))

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device, without waiting for the work that is queued there."""
        return self.pin(tensor).to(self.device, non_blocking=tensor.is_cpu)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to pinned memory, which torch does not reuse until the GPU has read it."""
        return tensor.pin_memory() if self.is_cuda and tensor.is_cpu else tensor


class SideStream:
    """A CUDA stream for long work, which must not hold up another thread's work on the same GPU."""

    def __init__(self, device_config: DeviceConfig) -> None:
        self._stream = torch.cuda.Stream(device_config.device) if device_config.is_cuda else None
        if self._stream:  # it will read the weights
            self._stream.wait_stream(torch.cuda.current_stream(device_config.device))

    @contextmanager
    def use(self) -> Iterator[None]:
        """The context ends once its work has run, so that any stream may read the results."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()


def has_fast_bfloat16(device: torch.device) -> bool:
    """A CPU without instructions for it multiplies bfloat16 several times slower than float32."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
