"""Tensor parallelism: the part of each weight that one shard of a stage holds.

A shard has some of a layer's heads and some of its MLP's width. It takes those outputs of the
matrices that read the hidden states, and those inputs of the matrices that write them. The latter
give partial results, which the layer sums over the shards. So every shard has whole hidden states.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.kv_cache import HeadShape, KVCacheSpec
from eyrie.models.quantization.formats import INPUT_ALIGNMENT
from eyrie.models.state_cache import StateShape


@dataclass(frozen=True)
class Split:
    """One dimension of a stored weight, and the parts of it that a shard takes, in order."""

    total: int
    parts: tuple[slice, ...]

    @staticmethod
    def of(size: "Size") -> "Split":
        return size if isinstance(size, Split) else Split(size, (slice(0, size),))

    @property
    def size(self) -> int:
        return sum(part.stop - part.start for part in self.parts)

    def __add__(self, other: "Split") -> "Split":
        """For a weight that has this dimension's elements and then the other's."""
        later = (slice(self.total + part.start, self.total + part.stop) for part in other.parts)
        return Split(self.total + other.total, _merged([*self.parts, *later]))

    def times(self, count: int) -> "Split":
        """For a weight that has `count` consecutive elements in the place of each."""
        parts = (slice(part.start * count, part.stop * count) for part in self.parts)
        return Split(self.total * count, tuple(parts))

    def take(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """A lone part is a view, so the rest of a mapped file is never read."""
        parts = [tensor.narrow(dim, part.start, part.stop - part.start) for part in self.parts]
        return torch.cat(parts, dim) if parts[1:] else parts[0]


Size = int | Split  # a plain number is a dimension that every shard takes whole


class Collectives(Protocol):
    """Every shard of a stage makes the same calls in the same order, with contiguous tensors."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the shards."""

    def broadcast(self, tensor: Tensor) -> None:
        """Replace the tensor with the leader's."""


@dataclass(frozen=True)
class Sharding:
    """One shard's place in its stage. The default is a stage that is not divided."""

    rank: int = 0
    size: int = 1
    group: Collectives | None = None  # needed to compute, but not to load

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def heads(self, count: int, head_size: int = 1) -> Split:
        """Its share of `count` heads.

        KV heads that do not divide evenly are repeated until they do. Each shard then has those
        that its queries read, and equally many queries for each.
        """
        num_own, num_copies = self._count_own(count), self.size // math.gcd(count, self.size)
        own = ((self.rank * num_own + number) // num_copies for number in range(num_own))
        return Split(count, _merged(slice(head, head + 1) for head in own)).times(head_size)

    def features(self, count: int) -> Split:
        """Its share of an MLP's width or of the vocabulary. The shares need not be equal."""
        unit = INPUT_ALIGNMENT if count >= INPUT_ALIGNMENT * self.size else 1
        edges = [*(count * rank // self.size // unit * unit for rank in range(self.size)), count]
        return Split(count, (slice(edges[self.rank], edges[self.rank + 1]),))

    def head_shape(self, whole: HeadShape) -> HeadShape:
        return whole._replace(
            num_heads=self._count_own(whole.num_heads),
            num_kv_heads=self._count_own(whole.num_kv_heads),
        )

    def state_shape(self, whole: StateShape) -> StateShape:
        return whole._replace(
            num_key_heads=self._count_own(whole.num_key_heads),
            num_value_heads=self._count_own(whole.num_value_heads),
        )

    def caches(self, whole: Iterable[KVCacheSpec]) -> list[KVCacheSpec]:
        """What it caches for each layer. Pages and slots have the same ids on every shard."""
        return list(map(self._cache, whole))

    def sum(self, partial: Tensor) -> Tensor:
        """The sum of the shards' partial results. It may overwrite `partial`."""
        if self.size > 1:
            self._collectives.all_reduce(partial := partial.contiguous())
        return partial

    def gather(self, own: Tensor, count: int) -> Tensor:
        """[tokens, count], from each shard's outputs for its `features(count)`.

        It is a sum among zeros. An all-gather would need equal shares, and on NVSwitch some NCCL
        releases order its parts by GPU and not by rank.
        """
        if self.size == 1:
            return own
        (part,) = self.features(count).parts
        return self.sum(F.pad(own, (part.start, count - part.stop)))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's tensor. The other shards pass in room for it."""
        self._collectives.broadcast(tensor := tensor.contiguous())
        return tensor

    @property
    def _collectives(self) -> Collectives:
        assert self.group is not None
        return self.group

    def _count_own(self, num_heads: int) -> int:
        return num_heads // math.gcd(num_heads, self.size)

    def _cache(self, whole: KVCacheSpec) -> KVCacheSpec:
        heads, conv = self.head_shape(whole.heads), whole.conv
        num_absent = (whole.heads.num_kv_heads - heads.num_kv_heads) * conv.channels_per_kv_head
        return whole._replace(
            heads=heads,
            conv=conv._replace(num_channels=conv.num_channels - num_absent),
            state=whole.state and self.state_shape(whole.state),
        )


UNSHARDED = Sharding()


def possible_shard_counts(caches: Iterable[KVCacheSpec]) -> list[int]:
    """Those that divide every layer's query heads, or its value heads if it is recurrent."""
    most = math.gcd(*(c.state.num_value_heads if c.state else c.heads.num_heads for c in caches))
    return [count for count in range(1, most + 1) if most % count == 0]


def _merged(parts: Iterable[slice]) -> tuple[slice, ...]:
    merged: list[slice] = []
    for part in parts:
        is_adjacent = merged and merged[-1].stop == part.start
        merged.append(slice(merged.pop().start, part.stop) if is_adjacent else part)
    return tuple(merged)
