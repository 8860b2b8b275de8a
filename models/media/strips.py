"""Goes through an image in strips, so that no step copies the whole of a large image."""

from collections.abc import Iterator

from PIL.Image import Image

_STRIP_PIXELS = 1 << 19


def strips(image: Image) -> Iterator[Image]:
    """The strips from top to bottom."""
    height = max(1, _STRIP_PIXELS // max(1, image.width))
    for top in range(0, image.height, height):
        yield image.crop((0, top, image.width, min(top + height, image.height)))
