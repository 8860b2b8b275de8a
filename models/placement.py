"""Where a worker computes, and in which precision."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import psutil
import torch

from eyrie.models.native.abi import obstacle


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of activations and KV
    prefer_native: bool = False  # use the C kernels, on a machine where they can run
    fuse: bool = False  # use the Triton kernels, which on a CPU only the interpreter can run
    replay: bool = False  # run fused steps at a few padded sizes: on a card, as CUDA graphs

    @classmethod
    def on_cpu(cls, dtype: str = "auto") -> Self:
        if dtype == "auto":
            return cls(torch.device("cpu"), torch.float32, prefer_native=True)
        return cls(torch.device("cpu"), getattr(torch, dtype))

    @classmethod
    def for_serving(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            return cls.on_cpu()
        return cls(device, torch.bfloat16, fuse=find_spec("triton") is not None, replay=True)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_native(self) -> bool:
        return self.prefer_native and obstacle() is None

    def describe_arithmetic(self) -> str:
        if self.is_native:
            return "C kernels, with float32 sums and the weights as narrow as they are stored"
        means = "Triton kernels" if self.fuse else "plain torch"
        why = f". The faster C kernels cannot run here: {obstacle()}" if self.prefer_native else ""
        return f"{str(self.dtype).removeprefix('torch.')} in {means}{why}"

    def total_memory(self) -> int:
        if self.device.type == "cpu":
            return psutil.virtual_memory().total
        return torch.cuda.mem_get_info(self.device)[1]

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)

    def indices(self, values: object) -> torch.Tensor:
        return self.send(torch.as_tensor(values, dtype=torch.int64))

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """To the device, without waiting for the work that is queued there."""
        return self.stage(tensor).to(self.device, non_blocking=tensor.is_cpu)

    def stage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Into pinned memory, which torch does not reuse until a card has read it."""
        return tensor.pin_memory() if self.is_cuda and tensor.is_cpu else tensor


def has_fast_bfloat16(device: torch.device) -> bool:
    """A CPU without instructions for it multiplies bfloat16 several times slower than float32."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


NOWHERE = Placement(torch.device("meta"), torch.float32)  # for checking shapes
