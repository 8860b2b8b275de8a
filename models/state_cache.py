"""The storage of recurrent layers' state. The scheduler decides which sequence each slot holds.

A slot's matrices have passed only known tokens. It also keeps the inputs of the last step's drafts,
and the next step replays those that were accepted. So no draft needs a matrix of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig


class StateShape(NamedTuple):
    """A gated delta net's sizes. Each key head serves several consecutive value heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int  # of the causal convolution

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def num_channels(self) -> int:
        """The convolution's: the queries, the keys and the values."""
        return 2 * self.key_size + self.value_size

    @property
    def input_size(self) -> int:
        """The elements of a token that change the state: those channels, and then b and a."""
        return self.num_channels + 2 * self.num_value_heads

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_dim, self.value_dim

    def inputs_shape(self, max_drafts: int) -> tuple[int, int]:
        """The last known tokens that the convolution reads, and then the drafts."""
        return self.kernel_size - 1 + max_drafts, self.input_size

    def slot_bytes(self, max_drafts: int, dtype: torch.dtype) -> int:
        matrix_bytes = math.prod(self.matrices_shape) * torch.float32.itemsize
        return matrix_bytes + math.prod(self.inputs_shape(max_drafts)) * dtype.itemsize


@dataclass(frozen=True, eq=False)
class StatePool:
    """The slots of some layers that have one shape."""

    device_config: DeviceConfig
    shape: StateShape
    num_slots: int
    max_drafts: int
    matrices: dict[int, Tensor]  # by layer: float32 [slots, value heads, key_dim, value_dim]
    inputs: dict[int, Tensor]  # by layer: [slots, kernel_size - 1 + max_drafts, input_size]

    @classmethod
    def allocate(
        cls,
        device_config: DeviceConfig,
        shape: StateShape,
        layers: Sequence[int],
        num_slots: int,
        max_drafts: int,
    ) -> Self:
        """Without zeroing, so that the system commits the memory only as it is used."""

        def by_layer(slot_shape: tuple[int, ...], dtype: torch.dtype) -> dict[int, Tensor]:
            size, device = (num_slots, *slot_shape), device_config.device
            return {layer: torch.empty(size, dtype=dtype, device=device) for layer in layers}

        matrices = by_layer(shape.matrices_shape, torch.float32)
        inputs = by_layer(shape.inputs_shape(max_drafts), device_config.dtype)
        return cls(device_config, shape, num_slots, max_drafts, matrices, inputs)
