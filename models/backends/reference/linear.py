"""Matrix products. Decoding is bound by memory traffic, so the weights' width sets its speed."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.cpu.linear import FORMATS, PackedLinear
from eyrie.models.device import Placement

Linear = Callable[[Tensor], Tensor]


class PlainLinear:
    """The twin of every fast kernel: it runs anywhere, and is their reference."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self._weight, self._bias)


def make_linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    if placement.is_native and weight.dtype in FORMATS:
        return PackedLinear(weight, bias)
    return PlainLinear(placement.put(weight), None if bias is None else placement.put(bias))
