"""The KV cache's storage. The scheduler decides which sequence each page belongs to."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from eyrie.models.device import DeviceConfig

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

    def covers(self, other: Self) -> bool:
        """Whether this range includes every token that `other` does, at every position."""
        if self.window:
            return 0 < (other.window or other.block or 0) <= self.window
        return not self.block or self == other


class KVCacheSpec(NamedTuple):
    """The cache that one layer needs."""

    heads: HeadShape
    attention_range: AttentionRange = AttentionRange()

    @property
    def size_per_token(self) -> int:
        """The number of elements that the layer caches for each token."""
        return 2 * self.heads.num_kv_heads * self.heads.head_dim


@dataclass(frozen=True, eq=False)
class PagedKV:
    """The KV of some layers that have one head shape and use one page table."""

    device_config: DeviceConfig
    heads: HeadShape
    num_pages: int
    page_size: int
    cache_group: int
    attention_ranges: dict[int, AttentionRange] = field(default_factory=dict)  # by layer
    pools: dict[int, Tensor] = field(default_factory=dict)  # by layer: [slots, k + v heads, dim]


def make_pool(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate without zeroing, so that the system commits the memory only as it is used."""
    elements = torch.empty(math.prod(shape) + _OVERHANG, dtype=dtype, device=device)
    return elements[:-_OVERHANG].view(shape)
