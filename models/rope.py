"""Rotary position embeddings (RoPE): their settings, and the positions that they are given.

A position is not a KV slot. Under M-RoPE, an image takes fewer positions than it has tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

# The index of an image's first token, its height and its width. A video's grid repeats, and the
# time of each repeat follows.
Grid = tuple[int, ...]
CosSin = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, q + k + v heads, head_dim]
Rope = Callable[[Tensor], CosSin]  # takes positions [tokens, axes]


class Axis(IntEnum):
    INDEX = 0  # the token's index in its sequence, which images do not affect
    TIME = 1
    HEIGHT = 2
    WIDTH = 3


class QueryScaling(NamedTuple):
    """Multiplies the query at position p by 1 + rate * log(1 + (p + offset) // period)."""

    rate: float
    period: int
    offset: int = 0

    def at(self, positions: Tensor) -> Tensor:
        """The factors [tokens, 1, 1] for positions [tokens, axes]."""
        periods = (positions[:, Axis.INDEX, None, None] + self.offset) // self.period
        return 1 + self.rate * periods.log1p()


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # head_dim / 2 of them; all zeros means no rotation (NoPE)
    scale: float = 1.0
    axes: tuple[int, ...] | None = None  # the `Axis` of each frequency; by default the index
    is_interleaved: bool = False  # rotates adjacent pairs, and not pairs half a head apart
    query_scaling: QueryScaling | None = None


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the pairs that are half a head apart."""
    return (heads * cos).addcmul(heads.roll(heads.shape[-1] // 2, -1), sin)


def mrope_positions(start: int, end: int, grids: Sequence[Grid]) -> np.ndarray:
    """The positions [tokens, axes] of the tokens from `start` to `end` of a sequence.

    Text advances on every axis. A grid's cells share a time and count along its height and width,
    and the text after it continues from the largest position among them.
    """
    positions = np.arange(start, end)[:, None].repeat(len(Axis), 1)
    if not grids:
        return positions
    spatial, num_saved = positions[:, Axis.TIME :], 0
    for first, height, width, *video_times in grids:
        times = video_times or [0]
        num_cells = len(times) * height * width
        stop, saving = first + num_cells, num_cells - max(times[-1] + 1, height, width)
        if stop <= start:
            num_saved += saving
        elif first < end:
            cells = np.arange(max(first, start), min(stop, end)) - first
            repeat, row, column = np.unravel_index(cells, (len(times), height, width))
            places = np.stack([np.take(times, repeat), row, column], 1)
            spatial[first + cells - start] += places - cells[:, None]
            spatial[stop - start :] -= saving
    spatial -= num_saved
    return positions
