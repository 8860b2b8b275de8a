"""Experts as grouped matmuls. No shape depends on the routing, so a CUDA graph can hold them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from eyrie.models.backends.interface import ExpertMatrices
from eyrie.models.backends.triton.kernels.elementwise import silu_and_mul
from eyrie.models.backends.triton.kernels.moe import group_by_expert, grouped_matmul
from eyrie.models.device import DeviceConfig


class StackedExperts:
    def __init__(
        self, matrices: Iterable[ExpertMatrices], num_experts: int, device_config: DeviceConfig
    ) -> None:
        device, dtype = device_config.device, device_config.dtype
        for number, pair in enumerate(matrices):
            if number == 0:
                self._gate_up, self._down = (
                    torch.empty(num_experts, *each.shape, device=device, dtype=dtype)
                    for each in pair
                )
            # Copied in place, so that the GPU never holds a layer twice.
            self._gate_up[number], self._down[number] = pair

    def __call__(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        groups = group_by_expert(expert_ids, len(self._down))
        gate_up = grouped_matmul(hidden, self._gate_up, groups)
        activations = silu_and_mul(gate_up.flatten(0, 1)).unflatten(0, expert_ids.shape)
        return grouped_matmul(activations, self._down, groups)
