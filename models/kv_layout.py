"""Divides a model's layers into cache groups, so that sliding-window layers can free their pages.

A request has one page table for each cache group, and a group's layers have the same attention
range. All groups take their pages from the same pools: the n-th layer of every group stores its KV
in the n-th pool. A page that a sliding-window group frees can therefore go to any other group.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec, PagedKV, make_pool

# Groups of unequal size, stage cuts and the drafter leave part of each page unused. Beyond these
# limits, short requests would lose more than long ones gain, so all layers share one page table.
_MAX_OVERHEAD, _MAX_GROUPS = 1.25, 8


@dataclass(frozen=True)
class KVLayout:
    caches: tuple[KVCacheSpec, ...]  # by layer
    group_of_layer: tuple[int, ...]
    group_ranges: tuple[AttentionRange, ...]
    drafter_group: int = 0  # the group whose page table the drafter uses

    @classmethod
    def single(cls, caches: Sequence[KVCacheSpec], *others: AttentionRange) -> Self:
        """One group, whose range covers all the layers' ranges and the `others`."""
        ranges = [*(cache.attention_range for cache in caches), *others]
        covering = (each for each in ranges if all(map(each.covers, ranges)))
        return cls(tuple(caches), (0,) * len(caches), (next(covering, AttentionRange()),))

    @classmethod
    def choose(
        cls,
        caches: Sequence[KVCacheSpec],
        stages: Sequence[range],
        drafter_range: AttentionRange | None = None,
        drafter_size: int = 0,
    ) -> Self:
        """`drafter_size` is the number of elements that the drafter caches for each token."""
        single = cls.single(caches, *filter(None, [drafter_range]))
        grouped = cls._by_range(caches)
        if drafter_range:
            covering = [
                n for n, own in enumerate(grouped.group_ranges) if own.covers(drafter_range)
            ]
            if not covering:
                return single
            grouped = replace(grouped, drafter_group=covering[0])

        def size_per_token(layout: KVLayout) -> int:
            slot_size = sum(map(layout.slot_size, stages)) + drafter_size
            return len(layout.group_ranges) * slot_size

        is_compact = size_per_token(grouped) <= _MAX_OVERHEAD * size_per_token(single)
        return grouped if is_compact and len(grouped.group_ranges) <= _MAX_GROUPS else single

    def slot_size(self, layers: range) -> int:
        """The number of elements in one slot of all the pools of a stage with these layers."""
        pools = {self._pool_of(layer, layers): self.caches[layer] for layer in layers}
        return sum(cache.size_per_token for cache in pools.values())

    def allocate(
        self, layers: range, num_pages: int, page_size: int, device_config: DeviceConfig
    ) -> list[PagedKV]:
        pools: dict[tuple[HeadShape, int], Tensor] = {}
        caches: dict[tuple[HeadShape, int], PagedKV] = {}
        for layer in layers:
            (heads, attention_range), group = self.caches[layer], self.group_of_layer[layer]
            if (key := self._pool_of(layer, layers)) not in pools:
                shape = num_pages * page_size, 2 * heads.num_kv_heads, heads.head_dim
                pools[key] = make_pool(shape, device_config.dtype, device_config.device)
            kv = PagedKV(device_config, heads, num_pages, page_size, group)
            kv = caches.setdefault((heads, group), kv)
            kv.attention_ranges[layer], kv.pools[layer] = attention_range, pools[key]
        return list(caches.values())

    @classmethod
    def _by_range(cls, caches: Sequence[KVCacheSpec]) -> Self:
        """Deal the layers of each range among groups as large as the rarest range's."""
        layer_ranges = [cache.attention_range for cache in caches]
        counts = Counter(layer_ranges)
        ranges = [each for each, n in counts.items() for _ in range(0, n, min(counts.values()))]
        groups = (
            ranges.index(each) + layer_ranges[:layer].count(each) % ranges.count(each)
            for layer, each in enumerate(layer_ranges)
        )
        return cls(tuple(caches), tuple(groups), tuple(ranges))

    def _pool_of(self, layer: int, layers: range) -> tuple[HeadShape, int]:
        kinds = [(self.caches[n].heads, self.group_of_layer[n]) for n in range(layers.start, layer)]
        heads = self.caches[layer].heads
        return heads, kinds.count((heads, self.group_of_layer[layer]))
