"""RoPE in plain torch. Angles are computed for each batch, so no table limits the context."""

import torch
from torch import Tensor

from eyrie.models.attention import QKV
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import HeadShape
from eyrie.models.rope import Axis, CosSin, RopeSpec, rotate


class ReferenceRope:
    def __init__(self, spec: RopeSpec, heads: HeadShape, device_config: DeviceConfig) -> None:
        self._spec, self._device_config = spec, device_config
        half = torch.tensor(spec.frequencies, device=device_config.device)
        self._frequencies = torch.cat([-half, half])  # the first half's sines are negative
        self._axes = device_config.indices(2 * (spec.axes or (Axis.INDEX,) * len(half)))
        # Value heads get an angle of zero, so that one multiply rotates the whole fused projection.
        head_ids = device_config.indices(range(heads.num_qkv_heads))[:, None]
        self._is_query = head_ids < heads.num_heads
        self._is_rotated = head_ids < heads.num_heads + heads.num_kv_heads

    def __call__(self, positions: Tensor) -> CosSin:
        angles = positions.index_select(1, self._axes)[:, None] * self._frequencies
        scale: Tensor | float = self._spec.scale
        if scaling := self._spec.query_scaling:
            scale = scale * torch.where(self._is_query, scaling.at(positions), 1.0)
        cos = torch.where(self._is_rotated, angles.cos() * scale, 1.0)
        sin = torch.where(self._is_rotated, angles.sin() * scale, 0.0)
        return self._device_config.put(cos), self._device_config.put(sin)


def apply_rope(qkv: QKV) -> tuple[Tensor, Tensor]:
    """Norm and rotate the heads. Returns the queries, and the keys followed by the values."""
    (heads, _, norms, (cos, sin), _), (num_queries, num_keys, head_dim) = qkv, qkv.head_shape
    if norms:
        queries, keys, values = heads.split_with_sizes([num_queries, num_keys, num_keys], 1)
        queries = torch.rms_norm(queries, [head_dim], norms.query_scale, norms.eps)
        keys = torch.rms_norm(keys, [head_dim], norms.key_scale, norms.eps)
        if norms.value_scale is not None:
            values = torch.rms_norm(values, [head_dim], norms.value_scale, norms.eps)
        heads = torch.cat([queries, keys, values], 1)
    heads = rotate(heads, cos, sin)
    queries, keys_values = heads.split_with_sizes([num_queries, 2 * num_keys], 1)
    return queries, keys_values
