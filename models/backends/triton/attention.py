"""Packs a batch's attention metadata into one array of integers, which a CUDA graph can be fed."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
from torch import Tensor

from eyrie.models.attention import QKV, Span
from eyrie.models.backends.triton.kernels.paged_attention import Tile, TileShape, attend
from eyrie.models.backends.triton.kernels.rope import rope_and_store
from eyrie.models.kv_cache import PagedKV
from eyrie.models.rope import Axis, mrope_positions

Array = TypeVar("Array", np.ndarray, Tensor)


def pack_metadata(kv: PagedKV, spans: Sequence[Span], size: int) -> np.ndarray:
    """Positions, slots and tiles, each padded to `size` entries, and then every span's pages."""
    offsets = list(accumulate((span.length for span in spans), initial=0))
    first_pages = list(accumulate((len(span.pages) for span in spans), initial=0))
    step = TileShape.choose(kv.heads, size).tile_tokens
    work = [
        (offset + at, min(step, span.length - at), span.start + at, first_page, span.window_lag)
        for span, offset, first_page in zip(spans, offsets, first_pages, strict=False)
        for at in range(0, span.length, step)
    ]
    array = np.zeros(metadata_length(size, first_pages[-1]), np.int32)
    positions, slots, tiles, pages = _sections(array, size)
    tiles[: len(work)] = np.reshape(work, (-1, tiles.shape[1]))
    pages[:] = list(chain.from_iterable(span.pages for span in spans))

    first_token, _, start, first_page, _ = tiles.repeat(tiles[:, 1], 0).T  # for each token
    index = start + np.arange(len(start)) - first_token
    page, within = np.divmod(index, kv.page_size)
    slots[: len(index)] = pages[first_page + page] * kv.page_size + within
    slots[len(index) :] = -1
    positions[: len(index)] = index[:, None]
    for span, offset in zip(spans, offsets, strict=False):
        if span.grids:
            positions[offset : offset + span.length] = mrope_positions(
                span.start, span.end, span.grids
            )
    return array


def metadata_length(size: int, num_pages: int) -> int:
    return size * (len(Axis) + 1 + len(Tile._fields)) + num_pages


class TritonAttentionMetadata:
    """Views of a `pack_metadata` array on the GPU. The host never needs to read its contents."""

    def __init__(self, kv: PagedKV, packed: Tensor, size: int) -> None:
        self.kv, self._shape = kv, TileShape.choose(kv.heads, size)
        self.positions, self._slots, self._tiles, self._pages = _sections(packed, size)

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        pool, attention_range = self.kv.pools[layer], self.kv.attention_ranges[layer]
        queries, page_size = rope_and_store(qkv, pool, self._slots), self.kv.page_size
        return attend(
            queries, pool, self._tiles, self._pages, page_size, attention_range, self._shape
        )


def _sections(packed: Array, size: int) -> tuple[Array, Array, Array, Array]:
    slots, tiles, pages = size * len(Axis), size * (len(Axis) + 1), metadata_length(size, 0)
    return (
        packed[:slots].reshape(size, -1),
        packed[slots:tiles],
        packed[tiles:pages].reshape(size, -1),
        packed[pages:],
    )
