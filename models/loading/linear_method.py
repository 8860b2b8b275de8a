"""How a linear layer's weight is loaded, fused, sized and multiplied.

No other code looks inside a `LinearWeight`. A quantised format is a subclass of `LinearMethod`,
with a `LinearWeight` that also holds its scales.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from eyrie.models.backends.interface import Backend, Experts, Linear


class ReadTensor(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor:
        """Raises `CheckpointError` if the tensor is missing or has another shape."""


@dataclass(frozen=True)
class LinearWeight:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None


class LinearMethod:
    """For weights that are not quantised."""

    def load(
        self, read: ReadTensor, module: str, in_features: int, out_features: int, bias: bool = False
    ) -> LinearWeight:
        weight = read(f"{module}.weight", out_features, in_features)
        return LinearWeight(weight, read(f"{module}.bias", out_features) if bias else None)

    def load_stack(
        self, read: ReadTensor, name: str, shape: tuple[int, int, int], is_transposed: bool
    ) -> Iterator[LinearWeight]:
        """Each expert's weight from one tensor. `shape` is [experts, out, in]."""
        count, out_features, in_features = shape
        stack = (
            read(name, count, in_features, out_features).mT if is_transposed else read(name, *shape)
        )
        return map(LinearWeight, stack)

    def fuse(self, parts: Sequence[LinearWeight]) -> LinearWeight:
        """One weight that computes the parts' outputs side by side."""
        biases = [part.bias for part in parts if part.bias is not None]
        weight = torch.cat([part.weight for part in parts])
        return LinearWeight(weight, torch.cat(biases) if biases else None)

    def select_outputs(self, whole: LinearWeight, indices: Tensor) -> LinearWeight:
        bias = None if whole.bias is None else whole.bias[indices]
        return LinearWeight(whole.weight[indices], bias)

    def as_tensors(self, linear: LinearWeight, module: str) -> dict[str, Tensor]:
        """The tensors that `load` would read this weight from."""
        return {f"{module}.{name}": each for name, each in vars(linear).items() if each is not None}

    def num_bytes(self, stored: Tensor, backend: Backend) -> int:
        """The memory that a tensor of the checkpoint takes once it is loaded."""
        return stored.numel() * backend.weight_dtype(stored.dtype).itemsize

    def build(self, linear: LinearWeight, backend: Backend) -> Linear:
        return backend.make_linear(linear.weight, linear.bias)

    def build_experts(
        self, pairs: Iterable[tuple[LinearWeight, LinearWeight]], count: int, backend: Backend
    ) -> Experts:
        """Each pair is one expert's gate_up and down."""
        return backend.make_experts(((first.weight, down.weight) for first, down in pairs), count)
