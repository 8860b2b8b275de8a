"""Divides a model's layers into cache groups, so that sliding-window layers can free their pages.

A request has one page table for each cache group, and a group's layers have the same attention
range. All groups take their pages from the same pools: the n-th layer of every group stores its KV
in the n-th pool, which is as wide as the widest of them. A page that a sliding-window group frees
can therefore go to any other group. Recurrent layers have a slot for each request, and no pages.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from eyrie.models.device import DeviceConfig
from eyrie.models.kv_cache import AttentionRange, KVCacheSpec, PagedKV, make_pool
from eyrie.models.quantization.kv_scales import KVScales
from eyrie.models.state_cache import StatePool, StateShape

# Groups of unequal size, stage cuts and the drafter leave part of each page unused. Beyond these
# limits all layers share one page table, unless windows repay that in a request of usual length.
_MAX_OVERHEAD, _MAX_GROUPS, _USUAL_TOKENS = 1.25, 8, 4096


@dataclass(frozen=True)
class KVLayout:
    caches: tuple[KVCacheSpec, ...]  # by layer
    group_of_layer: tuple[int, ...]  # 0 for a layer without pages
    group_ranges: tuple[AttentionRange, ...]
    drafter_group: int = 0  # the group whose page table the drafter uses

    @classmethod
    def single(cls, caches: Sequence[KVCacheSpec], *others: AttentionRange) -> Self:
        """One group, whose range covers all the layers' ranges and the `others`."""
        ranges = [*(cache.attention_range for cache in caches if cache.is_paged), *others]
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

        def size(layout: KVLayout, length: int) -> int:
            num_slots = sum(min(length, r.window or r.block or length) for r in layout.group_ranges)
            return num_slots * (sum(map(layout.slot_size, stages)) + drafter_size)

        is_compact = size(grouped, 1) <= _MAX_OVERHEAD * size(single, 1)
        is_compact |= size(grouped, _USUAL_TOKENS) < size(single, _USUAL_TOKENS)
        return grouped if is_compact and len(grouped.group_ranges) <= _MAX_GROUPS else single

    def slot_size(self, layers: range) -> int:
        """The number of elements in one slot of all the pools of a stage with these layers."""
        return sum(sum(self._widths(sharing)) for sharing in self._by_pool(layers))

    def slot_bytes(self, layers: range, device_config: DeviceConfig) -> int:
        conv_size = sum(self._widths(sharing)[1] for sharing in self._by_pool(layers))
        return device_config.cache_bytes(self.slot_size(layers), conv_size)

    def state_bytes(self, layers: range, max_drafts: int, dtype: torch.dtype) -> int:
        """The memory of one state slot in a stage with these layers."""
        by_shape = self._by_state_shape(layers).items()
        return sum(len(own) * shape.slot_bytes(max_drafts, dtype) for shape, own in by_shape)

    def allocate_states(
        self, layers: range, num_states: int, max_drafts: int, device_config: DeviceConfig
    ) -> list[StatePool]:
        return [
            StatePool.allocate(device_config, shape, own, num_states, max_drafts)
            for shape, own in self._by_state_shape(layers).items()
        ]

    def allocate(
        self,
        layers: range,
        num_pages: int,
        page_size: int,
        device_config: DeviceConfig,
        scales: Mapping[int, KVScales] | None = None,
    ) -> list[PagedKV]:
        """`scales` are by layer, for a cache in FP8."""
        caches: dict[object, PagedKV] = {}
        num_slots, device = num_pages * page_size, device_config.device
        for sharing in self._by_pool(layers):
            kv_width, conv_width = self._widths(sharing)
            pool = make_pool((num_slots, kv_width), device_config.kv_dtype, device)
            conv_inputs = make_pool((num_slots + 2, conv_width), device_config.dtype, device)
            conv_inputs[num_slots:].zero_()
            for layer in sharing:
                cache, group = self.caches[layer], self.group_of_layer[layer]
                shape = cache.heads, cache.latent_size, cache.conv
                kv = PagedKV(device_config, *shape, num_pages, page_size, group)
                kv = caches.setdefault((shape, group), kv)
                kv.attention_ranges[layer] = cache.attention_range
                kv.conv_inputs[layer] = conv_inputs
                kv.scales[layer] = (scales or {}).get(layer, KVScales())
                if cache.is_bidirectional:
                    kv.bidirectional_layers.add(layer)
                own = pool[:, : math.prod(cache.slot_shape)]
                kv.pools[layer] = own.unflatten(1, cache.slot_shape)
        kv_of = {layer: kv for kv in caches.values() for layer in kv.pools}
        for layer in layers:
            if (source := self.caches[layer].source) is not None:
                kv_of[source].share(source, layer)
        return list(caches.values())

    @classmethod
    def _by_range(cls, caches: Sequence[KVCacheSpec]) -> Self:
        """Deal the layers of each range among groups as large as the rarest range's."""
        layer_ranges = [cache.attention_range if cache.is_paged else None for cache in caches]
        counts = Counter(filter(None, layer_ranges))
        ranges = [each for each, n in counts.items() for _ in range(0, n, min(counts.values()))]
        groups = (
            ranges.index(each) + layer_ranges[:layer].count(each) % ranges.count(each)
            if each
            else 0
            for layer, each in enumerate(layer_ranges)
        )
        return cls(tuple(caches), tuple(groups), tuple(ranges))

    def _by_pool(self, layers: range) -> list[list[int]]:
        """For each of a stage's pools, the layers that share it."""
        pools: dict[int, list[int]] = {}
        num_placed = Counter[int]()  # by group
        for layer in layers:
            if self.caches[layer].is_paged:
                pools.setdefault(num_placed[self.group_of_layer[layer]], []).append(layer)
                num_placed[self.group_of_layer[layer]] += 1
        return list(pools.values())

    def _by_state_shape(self, layers: range) -> dict[StateShape, list[int]]:
        by_shape: dict[StateShape, list[int]] = {}
        for layer in layers:
            if shape := self.caches[layer].state:
                by_shape.setdefault(shape, []).append(layer)
        return by_shape

    def _widths(self, sharing: Sequence[int]) -> tuple[int, int]:
        """The elements in a pool's slot: for the KV, and for the convolutions' inputs."""
        caches = [self.caches[layer] for layer in sharing]
        return max(math.prod(c.slot_shape) for c in caches), max(
            c.conv.num_channels for c in caches
        )
