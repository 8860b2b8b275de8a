"""Experts that run one after another. The host waits for the router to learn which ones to run."""

from collections.abc import Iterable

import torch
from torch import Tensor

from eyrie.models.backends.interface import Activation, Backend, ExpertMatrices


class SeparateExperts:
    def __init__(
        self, matrices: Iterable[ExpertMatrices], activation: Activation, backend: Backend
    ) -> None:
        self._activation = activation
        self._experts = [
            [backend.make_linear(matrix, None) for matrix in pair] for pair in matrices
        ]

    def __call__(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        sorted_ids, order = expert_ids.flatten().sort()
        used_ids, counts = sorted_ids.unique_consecutive(return_counts=True)
        inputs = hidden.flatten(0, 1)[order].split(counts.tolist())
        outputs = torch.cat(list(map(self._run_expert, used_ids.tolist(), inputs)))
        return torch.empty_like(outputs).index_copy_(0, order, outputs).view(hidden.shape)

    def _run_expert(self, expert_id: int, hidden: Tensor) -> Tensor:
        gate_up, down = self._experts[expert_id]
        return down(self._activation(gate_up(hidden)))
