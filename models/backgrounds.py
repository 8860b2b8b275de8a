"""Chooses the colour that a picture with transparency is laid on."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from PIL.Image import Image

_DARK, _MIDDLING, _LIGHT = range(3)
_TONE_OF_LUMA = np.digitize(np.arange(256), (56, 200)).astype(np.uint8)


def choose_background(bands: Iterable[Image]) -> Literal["white", "black"]:
    """Black for light writing or drawing on a transparent ground, which white would hide.

    A shape is seen by its outline, so the tones along the outlines decide. But a light card with
    round corners has a light outline too. It fills its picture, and has other tones inside.
    """
    outline, area, num_pixels = np.zeros(3), np.zeros(3), 0
    last_row = None
    for band in bands:
        num_pixels += band.width * band.height
        pixels = np.asarray(band.convert("LA"))
        area += np.bincount(_TONE_OF_LUMA[pixels[..., 0]].ravel(), pixels[..., 1].ravel(), 3) / 255
        column = pixels if last_row is None else np.concatenate([last_row, pixels])
        last_row = pixels[-1:]
        for one, other in (pixels[:, :-1], pixels[:, 1:]), (column[:-1], column[1:]):
            at_edge = one[..., 1] != other[..., 1]
            one, other = one[at_edge], other[at_edge]
            step = one[:, 1].astype(np.int16) - other[:, 1]
            inner_luma = np.where(step > 0, one[:, 0], other[:, 0])
            outline += np.bincount(_TONE_OF_LUMA[inner_luma], np.abs(step), 3)
    would_vanish = outline[_LIGHT] > max(outline[_DARK], outline.sum() / 3)
    is_card = area.sum() > num_pixels / 2 and area[_DARK] + area[_MIDDLING] > 0
    return "black" if would_vanish and not is_card else "white"
