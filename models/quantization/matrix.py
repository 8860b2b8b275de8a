"""The one form that every quantised format is read into, and that every backend multiplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Encoding(IntEnum):
    """What a code stands for. An integer's code is unsigned, and has a zero point."""

    INT8 = 0
    FP8 = 1  # E4M3
    INT4 = 2
    FP4 = 3  # E2M1

    @property
    def bits(self) -> int:
        return 8 if self in (Encoding.INT8, Encoding.FP8) else 4

    @property
    def is_integer(self) -> bool:
        return self in (Encoding.INT8, Encoding.INT4)


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is (the value of its code - zero point) * scale * output scale.

    Each output's inputs are divided into groups, of which the last may be short.
    """

    encoding: Encoding
    in_features: int
    group_size: int
    codes: Tensor  # uint8 [out, in], or [out, in / 2] with the first of two codes in the low bits
    scales: Tensor  # [out, groups]
    zero_points: Tensor | None = None  # uint8 [out, groups]; by default the middle of the range
    output_scales: Tensor | None = None  # float32 [out], only for FP4

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[-2], self.in_features

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    @property
    def layout(self) -> object:
        """Matrices whose layouts are equal can be joined."""
        return self.encoding, self.in_features, self.group_size, list(self.tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self._with({name: change(tensor) for name, tensor in self.tensors.items()})

    def __getitem__(self, outputs: Tensor | slice) -> Self:
        return self.map(lambda tensor: tensor[outputs])

    def dequantize(self) -> Tensor:
        """The weights in float32."""
        weights = self._values()
        if self.zero_points is not None:
            weights -= self._for_each_input(self.zero_points)
        elif self.encoding.is_integer:
            weights -= 1 << (self.encoding.bits - 1)
        scales = self.scales.float()
        if self.output_scales is not None:
            scales = scales * self.output_scales[:, None]
        return weights.mul_(self._for_each_input(scales))

    def _values(self) -> Tensor:
        if self.encoding is Encoding.FP8:
            return self.codes.view(torch.float8_e4m3fn).float()
        codes = unpack_codes(self.codes, self.encoding.bits)[:, : self.in_features]
        if self.encoding.is_integer:
            return codes.float()
        magnitudes = codes.new_tensor(_FP4_MAGNITUDES, dtype=torch.float32)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]

    def _for_each_input(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group_size, 1)[:, : self.in_features]

    def _with(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)  # type: ignore[arg-type]


Matrix = Tensor | QuantizedMatrix  # [out, in]


def to_dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def concatenate(parts: Sequence[Matrix]) -> Matrix:
    """One matrix with all the parts' outputs. Parts in different formats are dequantised."""
    first, quantized = parts[0], [part for part in parts if isinstance(part, QuantizedMatrix)]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor) or [q.layout for q in quantized] != [first.layout] * len(parts):
        return _join([to_dense(part) for part in parts])
    return first._with({n: _join([q.tensors[n] for q in quantized]) for n in first.tensors})


def lies_transposed(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.stride(0) < tensor.stride(1)


def _join(tensors: list[Tensor]) -> Tensor:
    """Transposed parts are joined as they lie, since a GPU transposes far faster than its host."""
    if all(map(lies_transposed, tensors)):
        return torch.cat([tensor.T for tensor in tensors], 1).T
    return torch.cat(tensors)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code, from bytes or words that hold their first code in the lowest bits."""
    codes = packed.contiguous().view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
