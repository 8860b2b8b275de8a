"""A rotation in one call. In torch it takes a dozen, each dearer than all the arithmetic."""

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.positions import Axis
from eyrie.models.spec import DecoderSpec, QueryScaling, RopeSpec


class Rotator:
    def __init__(self, decoder: DecoderSpec, spec: RopeSpec) -> None:
        half = decoder.head_dim // 2
        self._frequencies = torch.tensor(spec.frequencies, dtype=torch.float32)
        self._axes = torch.tensor([Axis(axis) for axis in spec.axes or [Axis.INDEX] * half])
        self._shape = decoder.num_heads + 2 * decoder.num_kv_heads, decoder.head_dim
        self._rotary = abi.RopeConfig(
            abi.address(self._frequencies, half),
            abi.address(self._axes, half, dtype=torch.int64),
            decoder.num_heads,
            decoder.num_kv_heads,
            decoder.head_dim,
            spec.scale,
            *spec.query_scaling or QueryScaling(rate=0, period=1),
        )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        count = positions.shape[0]
        cos, sin = (self._frequencies.new_empty(count, *self._shape) for _ in range(2))
        given = abi.address(positions, count, len(Axis), dtype=torch.int64)
        cos_sin = abi.CosSin(cos.data_ptr(), sin.data_ptr())
        abi.library().compute_cos_sin(self._rotary, given, count, cos_sin)
        return cos, sin
