"""Rotary embeddings. Angles are computed for each batch, so there is no table to outgrow."""

import torch
from torch import Tensor

from eyrie.models.backends.cpu.rope import Rotator
from eyrie.models.device import DeviceConfig
from eyrie.models.positions import Axis
from eyrie.models.spec import DecoderSpec, RopeSpec

CosSin = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, q + k + v heads, d]


class Rotary:
    """Serves some layers of a decoder. Those that are alike share one rotation."""

    def __init__(self, spec: DecoderSpec, layers: range, device_config: DeviceConfig) -> None:
        kinds = {spec.layers[number].rotary: None for number in layers}
        self._kinds = [
            Rotator(spec, kind) if device_config.is_native else _Kind(spec, kind, device_config)
            for kind in kinds
        ]
        self._kind_of = {n: list(kinds).index(spec.layers[n].rotary) for n in layers}

    def __call__(self, positions: Tensor) -> dict[int, CosSin]:
        """Each layer's rotation, from positions [tokens, axes]."""
        rotations = [kind(positions) for kind in self._kinds]
        return {number: rotations[kind] for number, kind in self._kind_of.items()}


class _Kind:
    def __init__(self, decoder: DecoderSpec, spec: RopeSpec, device_config: DeviceConfig) -> None:
        self._spec, self._device_config = spec, device_config
        half = torch.tensor(spec.frequencies, device=device_config.device)
        self._frequencies = torch.cat([-half, half])  # the sign of a rotation's first half
        self._axes = device_config.indices(2 * (spec.axes or (Axis.INDEX,) * len(half)))
        # Value heads are turned by no angle, so that one product rotates the fused projection.
        heads = device_config.indices(range(decoder.num_heads + 2 * decoder.num_kv_heads))[:, None]
        self._is_query = heads < decoder.num_heads
        self._is_turned = heads < decoder.num_heads + decoder.num_kv_heads

    def __call__(self, positions: Tensor) -> CosSin:
        angles = positions.index_select(1, self._axes)[:, None] * self._frequencies
        scale: Tensor | float = self._spec.scale
        if growth := self._spec.query_scaling:
            periods = (positions[:, Axis.INDEX, None, None] + growth.offset) // growth.period
            scale = scale * (1 + self._is_query * growth.rate * periods.log1p())
        cos = torch.where(self._is_turned, angles.cos() * scale, 1.0)
        sin = torch.where(self._is_turned, angles.sin() * scale, 0.0)
        return self._device_config.put(cos), self._device_config.put(sin)
