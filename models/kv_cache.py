"""Paged KV, and the terms in which a packed batch of sequences attends to it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.layers.decoder_layer import QKV
from eyrie.models.positions import Grid
from eyrie.models.spec import DecoderSpec

_OVERHANG = 16  # the C kernels read whole vectors, and the last may pass the pool's end


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Those before `start` are already in its pages."""

    start: int
    length: int
    pages: Sequence[int]
    grids: Sequence[Grid] = ()
    window_lag: int = 0  # a sliding window starts where that of a token this much earlier would

    @property
    def end(self) -> int:
        return self.start + self.length


class AttentionMetadata(Protocol):
    """What every layer needs to know about a batch, worked out once."""

    positions: Tensor  # [tokens, axes], for the rotary embedding

    def attend(self, layer: int, heads: QKV) -> Tensor:
        """Store the new keys and values, then attend. Returns [tokens, heads * d]."""


Step = Callable[..., Sequence[Tensor]]  # of some packings, and then of tensors


class PagedKV:
    """Storage only: which page belongs to whom is the coordinator's business."""

    def __init__(
        self,
        spec: DecoderSpec,
        layers: range,
        num_pages: int,
        page_size: int,
        device_config: DeviceConfig,
    ) -> None:
        self.spec, self.layers, self.device_config = spec, layers, device_config
        self.num_pages, self.page_size = num_pages, page_size
        self.reaches = {spec.layers[layer].attention_range for layer in layers}
        shape = (num_pages * page_size, 2 * spec.num_kv_heads, spec.head_dim)
        self.pools = {
            layer: make_pool(shape, device_config.dtype, device_config.device) for layer in layers
        }

    def resized(self, num_pages: int) -> "PagedKV":
        return PagedKV(self.spec, self.layers, num_pages, self.page_size, self.device_config)


def make_pool(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not zeroed, so memory is committed as it is used. No slot counts before it is written."""
    numbers = torch.empty(math.prod(shape) + _OVERHANG, dtype=dtype, device=device)
    return numbers[:-_OVERHANG].view(shape)
