"""A set of gated MLPs. How each token's experts are chosen is a family's business."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from eyrie.models.backends import triton as kernels
from eyrie.models.backends.reference.linear import make_linear
from eyrie.models.device import DeviceConfig
from eyrie.models.layers.mlp import GatedMlp
from eyrie.models.loading.weights import Weights

Matrices = tuple[Tensor, Tensor]  # one expert's: [2 * inner, width] and [width, inner]


class Experts(Protocol):
    def __call__(self, rows: Tensor, choices: Tensor) -> Tensor:
        """Rows [tokens, k, width], each through the expert that `choices` [tokens, k] names."""


def load_experts(
    weights: Weights, count: int, width: int, inner: int, is_transposed: bool = False
) -> Experts:
    """Stored one by one, or stacked. A stack is [experts, out, in] unless `is_transposed`."""

    def stack(name: str, out_features: int, in_features: int) -> Tensor:
        if is_transposed:
            return weights.stored(name, count, in_features, out_features).mT
        return weights.stored(name, count, out_features, in_features)

    def apart(expert: Weights) -> Matrices:
        halves = [expert.stored(f"{name}_proj.weight", inner, width) for name in ("gate", "up")]
        return torch.cat(halves), expert.stored("down_proj.weight", width, inner)

    matrices: Iterator[Matrices]
    if "gate_up_proj" in weights:
        stacks = stack("gate_up_proj", 2 * inner, width), stack("down_proj", width, inner)
        matrices = zip(*stacks, strict=True)
    else:
        matrices = (apart(weights.under(str(number))) for number in range(count))
    if weights.device_config.fuse:
        return StackedExperts(matrices, count, width, inner, weights.device_config)
    return SeparateExperts(matrices, weights.device_config)


class SeparateExperts:
    """The host reads the choices, and calls each chosen expert in turn."""

    def __init__(self, matrices: Iterable[Matrices], device_config: DeviceConfig) -> None:
        self._experts = []
        for pair in matrices:
            gate_up, down = (
                make_linear(matrix.contiguous(), None, device_config) for matrix in pair
            )
            self._experts.append(GatedMlp(gate_up, down, device_config))

    def __call__(self, rows: Tensor, choices: Tensor) -> Tensor:
        chosen, order = choices.flatten().sort()
        numbers, counts = chosen.unique_consecutive(return_counts=True)
        shares = rows.flatten(0, 1)[order].split(counts.tolist())
        pairs = zip(numbers.tolist(), shares, strict=True)
        results = torch.cat([self._experts[number](share) for number, share in pairs])
        return torch.empty_like(results).index_copy_(0, order, results).view(rows.shape)


class StackedExperts:
    """Never waits for the device, and no shape depends on the choices, so a graph can hold it."""

    def __init__(
        self,
        matrices: Iterable[Matrices],
        count: int,
        width: int,
        inner: int,
        device_config: DeviceConfig,
    ) -> None:
        device, dtype = device_config.device, device_config.dtype
        self._gate_up = torch.empty(count, 2 * inner, width, device=device, dtype=dtype)
        self._down = torch.empty(count, width, inner, device=device, dtype=dtype)
        for number, pair in enumerate(matrices):  # in place, so the card never holds a layer twice
            self._gate_up[number], self._down[number] = pair

    def __call__(self, rows: Tensor, choices: Tensor) -> Tensor:
        groups = kernels.group_by_expert(choices, len(self._down))
        gate_up = kernels.grouped_matmul(rows, self._gate_up, groups)
        gated = kernels.silu_and_mul(gate_up.flatten(0, 1)).unflatten(0, choices.shape)
        return kernels.grouped_matmul(gated, self._down, groups)
