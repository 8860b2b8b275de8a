"""Packs a batch's attention metadata into one array of integers, which a CUDA graph can be fed."""

from collections.abc import Sequence
from itertools import accumulate, chain
from operator import sub
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from eyrie.models.attention import QKV, AttentionInputs, Span, list_conv_slots
from eyrie.models.backends.triton.kernels.paged_attention import Tile, TileShape, Work, attend
from eyrie.models.backends.triton.kernels.rope import rope_and_store, store
from eyrie.models.kv_cache import PagedKV
from eyrie.models.rope import Axis, mrope_positions

Array = TypeVar("Array", np.ndarray, Tensor)


class _Sections(NamedTuple, Generic[Array]):
    positions: Array
    slots: Array
    conv_slots: Array
    latest_keys: Array  # empty unless a layer is bidirectional
    tiles: Array
    pages: Array


def pack_metadata(kv: PagedKV, spans: Sequence[Span], size: int) -> np.ndarray:
    """The `_Sections`. All but the pages are padded to `size` rows."""
    offsets = list(accumulate((span.length for span in spans), initial=0))
    live = [_first_live_page(kv, span) for span in spans]
    stored = [span.pages[first:] for span, first in zip(spans, live, strict=True)]
    # Where each span's page 0 would be. The pages behind a window are left out.
    first_pages = list(map(sub, accumulate(map(len, stored), initial=0), live))
    step = TileShape.choose(kv, size).tile_tokens
    work = [
        (offset + at, min(step, span.length - at), span.start + at, first_page, _lag(span, at))
        for span, offset, first_page in zip(spans, offsets, first_pages, strict=False)
        for at in range(0, span.length, step)
    ]
    array = np.zeros(metadata_length(kv, size, sum(map(len, stored))), np.int32)
    positions, slots, conv_slots, latest_keys, tiles, pages = _sections(kv, array, size)
    tiles[: len(work)] = np.reshape(work, (-1, tiles.shape[1]))
    pages[:] = list(chain.from_iterable(stored))

    first_token, _, start, first_page, _ = tiles.repeat(tiles[:, 1], 0).T  # for each token
    index = start + np.arange(len(start)) - first_token
    page, within = np.divmod(index, kv.page_size)
    slots[: len(index)] = pages[first_page + page] * kv.page_size + within
    slots[len(index) :] = -1
    conv_slots[:] = kv.padding_slot
    if kv.conv.kernel_size and spans:
        conv_slots[: len(index)] = list_conv_slots(kv, spans)
    if kv.bidirectional_layers and spans:
        latest_keys[: len(index)] = np.concatenate([span.latest_keys() for span in spans])
    positions[: len(index)] = index[:, None]
    for span, offset in zip(spans, offsets, strict=False):
        if span.grids:
            positions[offset : offset + span.length] = mrope_positions(
                span.start, span.end, span.grids
            )
    return array


def metadata_length(kv: PagedKV, size: int, num_pages: int) -> int:
    return size * sum(_widths(kv)) + num_pages


class TritonAttentionMetadata:
    """Views of a `pack_metadata` array on the GPU. The host never needs to read its contents."""

    def __init__(self, kv: PagedKV, packed: Tensor, size: int) -> None:
        own = _sections(kv, packed, size)
        self.positions, self._slots, self.conv_slots = own.positions, own.slots, own.conv_slots
        self.kv = kv
        self._work = Work(own.tiles, own.pages, own.latest_keys, TileShape.choose(kv, size))

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        queries = rope_and_store(qkv, self.kv.pools[layer], self._slots)
        scale = qkv.scale or self.kv.heads.head_dim**-0.5
        return attend(queries, self.kv, layer, self._work, scale)

    def rope_and_store(self, layer: int, qkv: QKV) -> None:
        rope_and_store(qkv, self.kv.pools[layer], self._slots)

    def store_and_attend(self, layer: int, inputs: AttentionInputs) -> Tensor:
        queries, keys, values, scale, relative_bias = inputs
        stored = keys if values is None else torch.cat([keys, values], 1)
        store(stored, self.kv.pools[layer], self._slots)
        return attend(queries, self.kv, layer, self._work, scale, relative_bias)


def _lag(span: Span, offset: int) -> int:
    """The `window_lag` of the part of the span from this offset on."""
    return span.window_lag and span.window_lag + offset


def _first_live_page(kv: PagedKV, span: Span) -> int:
    ranges, position = set(kv.attention_ranges.values()), span.start - span.window_lag
    return min(each.first_attended(position) for each in ranges) // kv.page_size


def _widths(kv: PagedKV) -> tuple[int, ...]:
    return len(Axis), 1, kv.conv.kernel_size, int(bool(kv.bidirectional_layers)), len(Tile._fields)


def _sections(kv: PagedKV, packed: Array, size: int) -> _Sections[Array]:
    slots, conv_slots, latest_keys, tiles, pages = (size * n for n in accumulate(_widths(kv)))
    return _Sections(
        packed[:slots].reshape(size, -1),
        packed[slots:conv_slots],
        packed[conv_slots:latest_keys].reshape(size, kv.conv.kernel_size),
        packed[latest_keys:tiles],
        packed[tiles:pages].reshape(size, -1),
        packed[pages:],
    )
