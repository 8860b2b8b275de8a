"""RoPE's cosines and sines in one C call. torch needs a dozen calls, whose overhead dominates."""

import torch
from torch import Tensor

from eyrie.models.backends.cpu import abi
from eyrie.models.kv_cache import HeadShape
from eyrie.models.rope import Axis, QueryScaling, RopeSpec


class CpuRope:
    def __init__(self, spec: RopeSpec, heads: HeadShape) -> None:
        half = heads.head_dim // 2
        self._frequencies = torch.tensor(spec.frequencies, dtype=torch.float32)
        self._axes = torch.tensor([Axis(axis) for axis in spec.axes or [Axis.INDEX] * half])
        self._shape = heads.num_qkv_heads, heads.head_dim
        self.config = abi.RopeConfig(
            abi.address(self._frequencies, half),
            abi.address(self._axes, half, dtype=torch.int64),
            *heads,
            spec.scale,
            *spec.query_scaling or QueryScaling(rate=0, period=1),
        )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        count = positions.shape[0]
        cos, sin = (self._frequencies.new_empty(count, *self._shape) for _ in range(2))
        given = abi.address(positions, count, len(Axis), dtype=torch.int64)
        cos_sin = abi.CosSinBuffers(cos.data_ptr(), sin.data_ptr())
        abi.library().compute_cos_sin(self.config, given, count, cos_sin)
        return cos, sin
