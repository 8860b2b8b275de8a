"""Matrix products. Decoding is bound by memory traffic, so the weights' width sets its speed."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from eyrie.models.backends.cpu.linear import FORMATS, PackedLinear
from eyrie.models.device import DeviceConfig

Linear = Callable[[Tensor], Tensor]


class PlainLinear:
    """The twin of every fast kernel: it runs anywhere, and is their reference."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self._weight, self._bias)


def make_linear(weight: Tensor, bias: Tensor | None, device_config: DeviceConfig) -> Linear:
    if device_config.is_native and weight.dtype in FORMATS:
        return PackedLinear(weight, bias)
    return PlainLinear(device_config.put(weight), None if bias is None else device_config.put(bias))
