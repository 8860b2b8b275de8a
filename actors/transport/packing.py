"""Packs a message's tensors side by side into one flat buffer, so that they travel together."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eyrie.actors.worker import Tensors

ALIGNMENT_BYTES = 256


class TensorSpec(NamedTuple):
    name: str
    dtype_name: str
    shape: list[int]

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def packed_bytes(specs: Sequence[TensorSpec]) -> int:
    return sum(spec.num_bytes + -spec.num_bytes % ALIGNMENT_BYTES for spec in specs)


def pack(buffer: Tensor, specs: Sequence[TensorSpec], tensors: Tensors) -> None:
    for name, view in unpack(buffer, specs).items():
        view.copy_(tensors[name])


def unpack(buffer: Tensor, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """The tensors as views of the buffer."""
    views, start = {}, 0
    for spec in specs:
        views[spec.name] = buffer[start : start + spec.num_bytes].view(spec.dtype).view(spec.shape)
        start += packed_bytes([spec])
    return views
