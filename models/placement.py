"""Where a worker computes, and in which precision."""

from dataclasses import dataclass
from typing import Self

import psutil
import torch


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of activations and KV
    pack_weights: bool = False  # keep 16-bit matrices in 16 bits, although `dtype` is float32

    @classmethod
    def on_cpu(cls, dtype: str = "auto") -> Self:
        if dtype == "auto":
            return cls(torch.device("cpu"), torch.float32, pack_weights=True)
        return cls(torch.device("cpu"), getattr(torch, dtype))

    @classmethod
    def for_serving(cls, device: torch.device) -> Self:
        return cls.on_cpu() if device.type == "cpu" else cls(device, torch.bfloat16)

    def total_memory(self) -> int:
        if self.device.type == "cpu":
            return psutil.virtual_memory().total
        return torch.cuda.mem_get_info(self.device)[1]

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)

    def indices(self, values: object) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


NOWHERE = Placement(torch.device("meta"), torch.float32)  # for checking shapes
