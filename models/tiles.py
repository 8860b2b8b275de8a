"""How many of an image's tiles pass through a vision tower together."""

import torch
from torch import Tensor

_TILES_ON_A_GPU = 17  # a grid of four by four, and the tile that shows the whole image


def batch_tiles(tiles: Tensor) -> tuple[Tensor, ...]:
    """A GPU finishes one tile's kernels faster than they are launched, so it takes many.

    A CPU takes one, which keeps the memory of a large image to that of a small one.
    """
    return torch.split(tiles, _TILES_ON_A_GPU if tiles.is_cuda else 1)
