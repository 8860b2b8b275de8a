"""Packs a batch's attention metadata into one array of integers, which a CUDA graph can be fed."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from eyrie.models.attention import QKV, AttentionInputs, CacheAccess, Span, list_conv_slots
from eyrie.models.backends.triton.kernels.paged_attention import Work, attend
from eyrie.models.backends.triton.kernels.rope import rope_and_store, store
from eyrie.models.backends.triton.tiling import (
    Entry,
    Launch,
    SpanTable,
    choose_launches,
    enumerate_runs,
    plan_launch,
)
from eyrie.models.kv_cache import PagedKV
from eyrie.models.rope import Axis, mrope_positions

Array = TypeVar("Array", np.ndarray, Tensor)


class _Sections(NamedTuple, Generic[Array]):
    positions: Array  # [steps, tokens, axes]
    slots: Array  # [steps, tokens]
    conv_slots: Array
    latest_keys: Array  # empty unless a layer is bidirectional
    merges: Array
    entries: Sequence[Array]  # for each launch
    pages: Array


class MetadataLayout:
    """Where the `_Sections` are, for an access's cache and any batch of up to `size` tokens."""

    def __init__(self, access: CacheAccess, size: int) -> None:
        kv, num_steps = access.kv, access.num_steps
        assert num_steps == 1 or not (kv.conv.kernel_size or kv.bidirectional_layers)
        self._kv, self._launches = kv, choose_launches(kv, size)
        self._shapes = [
            (num_steps, size, len(Axis)),
            (num_steps, size),
            (size, kv.conv.kernel_size),
            (size if kv.bidirectional_layers else 0,),
            (size, 2),
            *((launch.num_entries, len(Entry._fields)) for launch in self._launches),
        ]
        self._offsets = list(accumulate(map(math.prod, self._shapes), initial=0))

    def length(self, num_pages: int) -> int:
        return self._offsets[-1] + num_pages

    def pack(self, spans: Sequence[Span]) -> np.ndarray:
        """The steps of a chain share all but their positions and slots, so it is planned once."""
        kv, (table, live_pages) = self._kv, _tabulate(self._kv, spans)
        array = np.zeros(self.length(sum(map(len, live_pages))), np.int32)
        positions, slots, conv_slots, latest_keys, merges, entries, pages = self._sections(array)
        slots[:], conv_slots[:] = -1, kv.padding_slot
        if not spans:
            return array
        np.concatenate(live_pages, out=pages)
        first_part = 0
        for launch, own in zip(self._launches, entries, strict=True):
            plan_launch(launch, table, first_part, own, merges)
            first_part += launch.num_parts

        owner, offset = enumerate_runs(table.length)  # for each token
        count, steps = len(owner), np.arange(len(slots))[:, None]
        index = table.start[owner] + offset + steps
        page, within = np.divmod(index, kv.page_size)
        slots[:, :count] = pages[table.first_page[owner] + page] * kv.page_size + within
        positions[:, :count] = index[..., None]
        for span, first in zip(spans, table.first_token.tolist(), strict=True):
            if span.grids:
                own = mrope_positions(span.start, span.end, span.grids)
                positions[:, first : first + span.length] = own + steps[..., None]
        if kv.conv.kernel_size:
            conv_slots[:count] = list_conv_slots(kv, spans)
        if kv.bidirectional_layers:
            latest_keys[:count] = np.concatenate([span.latest_keys() for span in spans])
        return array

    def view(self, packed: Tensor) -> list["TritonAttentionMetadata"]:
        """The metadata for each step, for whatever batch `packed` holds when the kernels run."""
        return self._steps(self._sections(packed))

    def upload(self, spans: Sequence[Span]) -> list["TritonAttentionMetadata"]:
        """For one batch, with no programs for padding. Each kernel keeps one, for the warm-up."""
        array = self.pack(spans)
        host = self._sections(array)
        sections = self._sections(self._kv.device_config.send(torch.from_numpy(array)))
        counts = (np.count_nonzero(Entry(*own.T).num_tokens) for own in host.entries)
        entries = [own[: max(1, n)] for own, n in zip(sections.entries, counts, strict=True)]
        last_split = np.flatnonzero(host.merges[:, 1] > 1).max(initial=0)
        merges = sections.merges[: last_split + 1]
        return self._steps(sections._replace(entries=entries, merges=merges))

    def _steps(self, sections: _Sections[Tensor]) -> list["TritonAttentionMetadata"]:
        return [
            TritonAttentionMetadata(self._kv, sections, self._launches, step)
            for step in range(len(sections.slots))
        ]

    def _sections(self, packed: Array) -> _Sections[Array]:
        bounds = zip(self._offsets, self._offsets[1:], self._shapes, strict=False)
        parts = [packed[start:stop].reshape(shape) for start, stop, shape in bounds]
        positions, slots, conv_slots, latest_keys, merges = parts[:5]
        pages = packed[self._offsets[-1] :]
        return _Sections(positions, slots, conv_slots, latest_keys, merges, parts[5:], pages)


class TritonAttentionMetadata:
    """Views of a packed array on the GPU. The host never needs to read its contents."""

    def __init__(
        self, kv: PagedKV, own: _Sections[Tensor], launches: Sequence[Launch], step: int
    ) -> None:
        self.kv, self.conv_slots = kv, own.conv_slots
        self.positions, self._slots = own.positions[step], own.slots[step]
        self._work = Work(launches, own.entries, own.merges, own.pages, own.latest_keys, step)

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        queries = rope_and_store(qkv, self.kv, layer, self._slots)
        scale = qkv.scale or self.kv.heads.head_dim**-0.5
        return attend(queries, self.kv, layer, self._work, scale)

    def rope_and_store(self, layer: int, qkv: QKV) -> None:
        rope_and_store(qkv, self.kv, layer, self._slots)

    def store_and_attend(self, layer: int, inputs: AttentionInputs) -> Tensor:
        queries, keys, values, scale, relative_bias = inputs
        stored = keys if values is None else torch.cat([keys, values], 1)
        store(stored, self.kv, layer, self._slots)
        return attend(queries, self.kv, layer, self._work, scale, relative_bias)


def _tabulate(kv: PagedKV, spans: Sequence[Span]) -> tuple[SpanTable, list[Sequence[int]]]:
    """The spans, and each one's pages without those behind every layer's window."""
    ranges, rows, live_pages = set(kv.attention_ranges.values()), [], []
    num_tokens = num_pages = 0
    for span in spans:
        first_key = min(each.first_attended(span.start - span.window_lag) for each in ranges)
        num_passed = first_key // kv.page_size
        first_page = num_pages - num_passed
        rows.append((num_tokens, span.length, span.start, first_page, span.window_lag, first_key))
        live_pages.append(span.pages[num_passed:])
        num_tokens, num_pages = num_tokens + span.length, first_page + len(span.pages)
    return SpanTable(*np.reshape(rows, (-1, len(SpanTable._fields))).T), live_pages
