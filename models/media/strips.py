"""Goes through a picture in strips, so that no copy of the whole is made, nor the GIL held long."""

from collections.abc import Iterator

from PIL.Image import Image

_STRIP_PIXELS = 1 << 19


def strips(image: Image) -> Iterator[Image]:
    """From top to bottom."""
    height = max(1, _STRIP_PIXELS // max(1, image.width))
    for top in range(0, image.height, height):
        yield image.crop((0, top, image.width, min(top + height, image.height)))
