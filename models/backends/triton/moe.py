"""Experts as grouped matmuls. No shape depends on the routing, so a CUDA graph can hold them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from eyrie.models.backends.interface import Access, Activation, ExpertMatrices, Runner
from eyrie.models.backends.triton.kernels.moe import group_by_expert, grouped_matmul
from eyrie.models.device import DeviceConfig
from eyrie.models.errors import CheckpointError
from eyrie.models.quantization.matrix import Matrix, QuantizedMatrix, lies_transposed, to_dense


class TokenCount:
    """Tells the experts of a padded pass how many of its tokens are real.

    Padding would otherwise choose experts too, and their weights would be read for nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.zeros((), dtype=torch.int32, device=device)  # every graph reads this
        self.current: Tensor | None = None  # None between passes

    @torch.inference_mode()
    def run(self, runner: Runner, accesses: Sequence[Access], *inputs: Tensor) -> Sequence[Tensor]:
        self.current = self._buffer.fill_(len(inputs[0]))
        try:
            return runner(accesses, *inputs)
        finally:
            self.current = None


class StackedExperts:
    def __init__(
        self,
        matrices: Iterable[ExpertMatrices],
        num_experts: int,
        activation: Activation,
        device_config: DeviceConfig,
        token_count: TokenCount,
    ) -> None:
        self._num_experts, self._activation = num_experts, activation
        self._token_count = token_count
        for number, pair in enumerate(matrices):
            if number == 0:
                self._gate_up, self._down = (_allocate(m, num_experts, device_config) for m in pair)
            # Copied in place, so that the GPU never holds a layer twice.
            for stack, matrix in zip((self._gate_up, self._down), pair, strict=True):
                _store(stack, number, matrix)

    def __call__(self, hidden: Tensor, expert_ids: Tensor) -> Tensor:
        groups = group_by_expert(expert_ids, self._num_experts, self._token_count.current)
        gate_up = grouped_matmul(hidden, self._gate_up, groups)
        activations = self._activation(gate_up.flatten(0, 1)).unflatten(0, expert_ids.shape)
        return grouped_matmul(activations, self._down, groups)


def _allocate(example: Matrix, count: int, device_config: DeviceConfig) -> Matrix:
    def stack_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.new_empty(count, *tensor.shape, device=device_config.device, dtype=dtype)

    if isinstance(example, Tensor):
        return stack_of(example, device_config.dtype)
    return example.map(stack_of)


def _store(stack: Matrix, number: int, matrix: Matrix) -> None:
    if isinstance(stack, Tensor):
        _copy(stack[number], to_dense(matrix))
    elif isinstance(matrix, QuantizedMatrix) and matrix.layout == stack.layout:
        for name, tensor in matrix.tensors.items():
            _copy(stack.tensors[name][number], tensor)
    else:
        raise CheckpointError("one layer's experts are in different formats, which GPUs cannot run")


def _copy(room: Tensor, tensor: Tensor) -> None:
    """A transposed tensor is moved as it lies, or torch would transpose it on the host, slowly."""
    room.copy_(tensor.T.to(room.device).T if lies_transposed(tensor) else tensor)
