"""The attention of unrolled training, for a whole batch in a few calls.

Each example's drafting rows are cut into tiles. A tile attends to the first step's keys that its
rows' windows cover, and each of its rows also to its own keys from the later steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.device import DeviceConfig

_TILE = 32


class _Tile(NamedTuple):
    first_query: int  # among the drafting rows
    num_queries: int
    first_row: int  # the same row, among all the rows
    first_key: int


class _Group(NamedTuple):
    """Tiles with a similar number of keys. Padding repeats the last query or key."""

    queries: Tensor  # [tiles, tile], indices of drafting rows
    keys: Tensor  # [tiles, keys], indices of rows
    is_visible: Tensor  # [tiles, tile, keys]


class UnrolledAttention:
    def __init__(
        self,
        lengths: Sequence[int],
        counts: Sequence[int],
        window: int | None,
        device_config: DeviceConfig,
    ) -> None:
        """Examples of these lengths lie end to end, and each ends with `counts` drafting rows."""
        window = window or max(lengths)
        alike, first_query, end = defaultdict(list), 0, 0
        for length, count in zip(lengths, counts, strict=True):
            start, end = end, end + length
            for row in range(end - count, end, _TILE):
                tile = _Tile(first_query, min(_TILE, end - row), row, max(start, row - window + 1))
                alike[(row - tile.first_key + _TILE).bit_length()].append(tile)
                first_query += tile.num_queries
        self._groups = [_group(tiles, window, device_config) for tiles in alike.values()]
        places = np.empty(first_query, np.int64)
        for number, tile in enumerate(tile for tiles in alike.values() for tile in tiles):
            places[tile.first_query :][: tile.num_queries] = range(
                number * _TILE, number * _TILE + tile.num_queries
            )
        # The index of each drafting row among the padded ones.
        self._places = device_config.indices(places)

    def attend(self, queries: Tensor, first: Tensor, later: Sequence[Tensor]) -> Tensor:
        """`first` has every row's keys and values, and each of `later` the drafting rows'."""
        parts = []
        for group in self._groups:
            own = torch.eye(_TILE, dtype=torch.bool, device=queries.device)
            mask = [group.is_visible, *[own.expand(len(group.keys), -1, -1)] * len(later)]
            context = [_take(first, group.keys), *(_take(step, group.queries) for step in later)]
            keys, values = torch.cat(context, 2).chunk(2, 1)
            attended = F.scaled_dot_product_attention(
                _take(queries, group.queries),
                keys,
                values,
                torch.cat(mask, 2)[:, None],
                enable_gqa=True,
            )
            parts.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts).index_select(0, self._places)


def _group(tiles: list[_Tile], window: int, device_config: DeviceConfig) -> _Group:
    first_query, num_queries, first_row, first_key = np.array(tiles).T[..., None]
    within, last_row = np.minimum(np.arange(_TILE), num_queries - 1), first_row + num_queries - 1
    keys = first_key + np.arange((last_row - first_key).max() + 1)
    distance = (
        device_config.indices(first_row + within)[..., None] - device_config.indices(keys)[:, None]
    )
    return _Group(
        device_config.indices(first_query + within),
        device_config.indices(np.minimum(keys, last_row)),
        (distance >= 0) & (distance < window),
    )


def _take(heads: Tensor, indices: Tensor) -> Tensor:
    """[tiles, heads, n, d], from heads [rows, heads, d] and indices [tiles, n]."""
    taken = heads.index_select(0, indices.flatten())
    return taken.view(*indices.shape, *heads.shape[1:]).transpose(1, 2)
