"""Rotary positions. They are not KV slots: an image laid out as a grid takes fewer of them."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

Grid = tuple[int, int, int]  # the index of an image's first row, its height and its width


class Axis(IntEnum):
    INDEX = 0  # the token's place in its sequence, whatever the images
    TIME = 1
    HEIGHT = 2
    WIDTH = 3


def mrope_positions(start: int, end: int, grids: Sequence[Grid]) -> np.ndarray:
    """[tokens, axes] for the tokens from `start` to `end` of a sequence with these grids.

    Text advances on every axis. A grid's cells share a time and count along its height and width,
    and the text after it goes on from its longer side.
    """
    positions = np.arange(start, end)[:, None].repeat(len(Axis), 1)
    spatial, num_saved = positions[:, Axis.TIME :], 0
    for first, height, width in grids:
        stop, saving = first + height * width, height * width - max(height, width)
        if stop <= start:
            num_saved += saving
        elif first < end:
            cells = np.arange(max(first, start), min(stop, end)) - first
            places = np.stack([np.zeros_like(cells), *np.divmod(cells, width)], 1)
            spatial[first + cells - start] += places - cells[:, None]
            spatial[stop - start :] -= saving
    spatial -= num_saved
    return positions
