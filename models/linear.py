"""Matrix products. Decoding is bound by memory traffic, so the weights' width sets its speed."""

import math
import warnings
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.placement import Placement

Linear = Callable[[Tensor], Tensor]


class PlainLinear:
    """The twin of every fast kernel: it runs anywhere, and is their reference."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self._weight, self._bias)


class PackedLinear:
    """FBGEMM's float16 weights with float32 rows and sums. Four rows cost about what one does."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch is retiring `quantized`
            self._packed = torch.ops.quantized.linear_prepack_fp16(
                weight.float(), None if bias is None else bias.float()
            )
        # The bare operator: its Python wrapper would add a twentieth to every product.
        self._multiply: Callable[..., Tensor] = torch.ops.quantized.linear_dynamic_fp16.op

    def __call__(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self._packed)


class RescaledLinear:
    """For bfloat16 weights outside float16's range. A power of two brings them in, exactly."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float) -> None:
        self._product = PackedLinear(weight * scale, None if bias is None else bias.float() * scale)
        self._inverse = 1 / scale

    def __call__(self, rows: Tensor) -> Tensor:
        return self._product(rows).mul_(self._inverse)


def make_linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    if placement.pack_weights and can_pack() and weight.dtype.itemsize == 2:
        if _fits_float16(weight):
            return PackedLinear(weight, bias)
        if 0 < (largest := float(weight.abs().max())) < math.inf:
            return RescaledLinear(weight, bias, 2.0 ** -math.frexp(largest)[1])
    return PlainLinear(placement.put(weight), None if bias is None else placement.put(bias))


@cache
def can_pack() -> bool:
    """Whether this build of torch has FBGEMM, and this processor can run it."""
    try:
        PackedLinear(torch.ones(1, 1), None)(torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    return True


def _fits_float16(weight: Tensor) -> bool:
    """bfloat16 has the wider range. Allow only a loss that float32's own sums would bury."""
    if weight.dtype == torch.float16:
        return True
    loss = (weight.half().bfloat16() - weight).abs().max()
    return bool(loss <= weight.abs().max() * 2**-20)
