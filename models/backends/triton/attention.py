"""A batch laid out for the attention kernels: one array of integers, which a graph can be fed."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
from torch import Tensor

from eyrie.models.backends.triton.paged_attention import Shape, Tile, attend
from eyrie.models.backends.triton.rope import turn_and_store
from eyrie.models.kv_cache import PagedKV, Span
from eyrie.models.layers.decoder_layer import Heads
from eyrie.models.positions import Axis, locate

Array = TypeVar("Array", np.ndarray, Tensor)


def plan(kv: PagedKV, spans: Sequence[Span], size: int) -> np.ndarray:
    """Positions, slots and tiles, each padded to `size` rows; and then every span's pages."""
    offsets = list(accumulate((span.length for span in spans), initial=0))
    first_pages = list(accumulate((len(span.pages) for span in spans), initial=0))
    step = Shape.choose(kv.spec, size).tile_tokens
    work = [
        (offset + at, min(step, span.length - at), span.start + at, first_page, span.window_lag)
        for span, offset, first_page in zip(spans, offsets, first_pages, strict=False)
        for at in range(0, span.length, step)
    ]
    array = np.zeros(plan_length(size, first_pages[-1]), np.int32)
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
            positions[offset : offset + span.length] = locate(span.start, span.end, span.grids)
    return array


def plan_length(size: int, num_pages: int) -> int:
    return size * (len(Axis) + 1 + len(Tile._fields)) + num_pages


class Tiling:
    """A `Packing` that reads a `plan` on the device. The host need not know what is in it."""

    def __init__(self, kv: PagedKV, plan: Tensor, size: int) -> None:
        self._kv, self._shape = kv, Shape.choose(kv.spec, size)
        self.positions, self._slots, self._tiles, self._pages = _sections(plan, size)

    def attend(self, layer: int, heads: Heads) -> Tensor:
        kv, pool = self._kv, self._kv.pools[layer]
        queries, reach = turn_and_store(heads, pool, self._slots), kv.spec.layers[layer].reach
        return attend(queries, pool, self._tiles, self._pages, kv.page_size, reach, self._shape)


def _sections(plan: Array, size: int) -> tuple[Array, Array, Array, Array]:
    slots, tiles, pages = size * len(Axis), size * (len(Axis) + 1), plan_length(size, 0)
    return (
        plan[:slots].reshape(size, -1),
        plan[slots:tiles],
        plan[tiles:pages].reshape(size, -1),
        plan[pages:],
    )
