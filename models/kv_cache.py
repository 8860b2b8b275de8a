"""The KV cache's storage. The scheduler decides which sequence each page belongs to."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.quantization.kv_scales import KVScales
from eyrie.models.state_cache import StateShape

_OVERHANG = 16  # the C kernels read whole vectors, and the last one may pass the pool's end


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def num_qkv_heads(self) -> int:
        return self.num_heads + 2 * self.num_kv_heads

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads


class AttentionRange(NamedTuple):
    """The earlier tokens that a layer attends to. The default is full attention."""

    window: int | None = None  # a sliding window of this many, counting the token itself
    block: int | None = None  # only those in the same block of this size (Llama 4's chunks)

    def first_attended(self, position: int) -> int:
        if self.window:
            return max(0, position - self.window + 1)
        return position - position % self.block if self.block else 0

    def covers(self, other: Self) -> bool:
        """Whether this range includes every token that `other` does, at every position."""
        if self.window:
            return 0 < (other.window or other.block or 0) <= self.window
        return not self.block or self == other


class ConvShape(NamedTuple):
    """A layer's causal convolutions over tokens. Their inputs are kept in pages, as the KV is."""

    num_channels: int = 0  # of all the convolutions together
    kernel_size: int = 0
    channels_per_kv_head: int = 0  # of those; a shard keeps them only for its own heads


class KVCacheSpec(NamedTuple):
    """The cache that one layer needs."""

    heads: HeadShape
    attention_range: AttentionRange = AttentionRange()
    latent_size: int = 0  # if set, the values are the first this many elements of the one key head
    conv: ConvShape = ConvShape()
    is_bidirectional: bool = False  # within the `bidirectional` ranges of a `Span`
    source: int | None = None  # another layer of this shape, whose KV this one reads
    state: StateShape | None = None  # a recurrent layer's, which has no pages

    @classmethod
    def recurrent(cls, state: StateShape) -> Self:
        return cls(HeadShape(0, 0, 0), state=state)

    @property
    def is_paged(self) -> bool:
        """Whether the layer has pages of its own."""
        return self.state is None and self.source is None

    @property
    def slot_shape(self) -> tuple[int, int]:
        """The key and value heads that are stored for a token, and their size."""
        return 1 if self.latent_size else 2 * self.heads.num_kv_heads, self.heads.head_dim

    @property
    def size_per_token(self) -> int:
        """The number of elements that the layer caches for each token."""
        return math.prod(self.slot_shape) + self.conv.num_channels if self.is_paged else 0


@dataclass(frozen=True, eq=False)
class PagedKV:
    """The KV of some layers that have one shape and use one page table.

    A layer's slots may be strided, since wider layers of other cache groups share its memory.
    """

    device_config: DeviceConfig
    heads: HeadShape
    latent_size: int
    conv: ConvShape
    num_pages: int
    page_size: int
    cache_group: int
    attention_ranges: dict[int, AttentionRange] = field(default_factory=dict)  # by layer
    bidirectional_layers: set[int] = field(default_factory=set)
    pools: dict[int, Tensor] = field(default_factory=dict)  # by layer: [slots, k + v heads, dim]
    scales: dict[int, KVScales] = field(default_factory=dict)  # by layer; 1 unless pools are FP8
    conv_inputs: dict[int, Tensor] = field(default_factory=dict)  # by layer: [slots + 2, channels]

    @property
    def value_dim(self) -> int:
        return self.latent_size or self.heads.head_dim

    @property
    def zero_slot(self) -> int:
        """The row of `conv_inputs` that stands for the positions before a sequence's first."""
        return self.num_pages * self.page_size

    @property
    def padding_slot(self) -> int:
        """The row of `conv_inputs` that a padded batch's spare tokens write to."""
        return self.zero_slot + 1

    def share(self, source: int, reader: int) -> None:
        """Let another layer attend to this one's KV, with the same mask."""
        self.pools[reader], self.scales[reader] = self.pools[source], self.scales[source]
        self.attention_ranges[reader] = self.attention_ranges[source]
        if source in self.bidirectional_layers:
            self.bidirectional_layers.add(reader)


def make_pool(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate without zeroing, so that the system commits the memory only as it is used."""
    elements = torch.empty(math.prod(shape) + _OVERHANG, dtype=dtype, device=device)
    return elements[:-_OVERHANG].view(shape)
