"""Matmuls whose weights stay in their stored type. Four tokens cost about what one does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.cpu.abi import Matrix, address, library, panel_width
from eyrie.models.backends.cpu.memory import allocate

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_features, self.in_features = weight.shape
        self._panels = _pack(weight, panel_width())
        self._bias = None if bias is None else bias.float().contiguous()
        self.matrix = Matrix(
            self._panels.data_ptr(),
            None if self._bias is None else address(self._bias, self.out_features),
            WEIGHT_DTYPES.index(weight.dtype),
            self.in_features,
            self.out_features,
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden, leading = hidden.contiguous(), hidden.shape[:-1]
        given, out = (
            address(hidden, *leading, self.in_features),
            hidden.new_empty(*leading, self.out_features),
        )
        library().matmul(self.matrix, given, leading.numel(), None, out.data_ptr())
        return out


def _pack(weight: Tensor, size: int) -> Tensor:
    """Reorder a weight into the panels that `matmul.h` reads."""
    if short := -len(weight) % size:
        weight = F.pad(weight, (0, 0, 0, short))
    halves = weight.unflatten(0, (-1, 2, size // 2))  # [panels, 2, lanes, inputs]
    ordered = halves.permute((0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2))
    return allocate(ordered.shape, weight.dtype).copy_(ordered)
