"""Chooses the background colour for an image with transparency."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

WHITE, GREY, BLACK = "#ffffff", "#a0a0a0", "#000000"

_DARK, _MIDDLING, _LIGHT = range(3)
_TONE_OF_LUMA = np.digitize(np.arange(256), (100, 200)).astype(np.uint8)


def choose_background(strips: Iterable[Image]) -> str:
    """White, unless that would hide light text. Then black, or grey if there is dark text too.

    The tones at the corners of the opaque shapes decide. Text has many corners, and the light rules
    of a table or a chart have few. A light panel with round corners has light corners too, but it
    fills its image and has other tones inside.
    """
    corners, area, num_pixels = np.zeros(3), np.zeros(3), 0
    last_row = None
    for strip in strips:
        num_pixels += strip.width * strip.height
        pixels = np.asarray(strip.convert("LA"))
        area += np.bincount(_TONE_OF_LUMA[pixels[..., 0]].ravel(), pixels[..., 1].ravel(), 3) / 255
        corners += _weigh_corners(pixels if last_row is None else np.vstack([last_row, pixels]))
        last_row = pixels[-1:]
    would_vanish = corners[_LIGHT] > max(corners[_DARK], corners.sum() / 3)
    is_card = area.sum() > num_pixels / 2 and area[_DARK] + area[_MIDDLING] > 0
    if is_card or not would_vanish:
        return WHITE
    return GREY if corners[_DARK] > corners[_LIGHT] / 100 else BLACK


def _weigh_corners(pixels: NDArray[np.uint8]) -> NDArray[np.intp]:
    """The corners' weight for each tone. `pixels` is [height, width, luma and alpha]."""
    twist = np.abs(np.diff(np.diff(pixels[..., 1].astype(np.int16), axis=0), axis=1))
    rows, columns = np.nonzero(twist)
    squares = pixels[np.add.outer(rows, [0, 0, 1, 1]), np.add.outer(columns, [0, 1, 0, 1])]
    most_opaque = squares[np.arange(len(rows)), squares[..., 1].argmax(1)]
    return np.bincount(_TONE_OF_LUMA[most_opaque[:, 0]], twist[rows, columns], 3)
