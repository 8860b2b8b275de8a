"""Decodes an image file into the upright RGB pixels that a viewer would show."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from eyrie.models.errors import ImageError, first_line
from eyrie.models.media.colours import rescale_transparent_colour, rgb_strips
from eyrie.models.media.formats import FORMATS, Format, identify

# [3, height, width], which is how image processors want it, so they make no copy of their own.
Pixels = NDArray[np.uint8]

SUFFIXES = {suffix for known in FORMATS for suffix in known.suffixes}
MAX_PIXELS = 120_000_000  # a 108-megapixel camera gives 12,000 by 9,000
MAX_SIDE = 100_000  # each row has a cost of its own, however short it is

# By EXIF orientation: whether the file's rows are the upright image's columns, and the directions
# of its rows and columns. `ImageOps.exif_transpose` would make another copy of the whole image.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side; scale it down"


def count_pages(data: bytes) -> int:
    """A TIFF, a HEIC or an AVIF may hold several images. Nothing is decoded to count them."""
    with _reading(data) as kind:
        return len(kind.pages.find(data))


def decode_image(data: bytes, page: int = 0) -> Pixels:
    """For an animation, this decodes the first frame."""
    with _reading(data) as kind, kind.open(data, page) as image:
        _check_size(image)
        return pixels_of(image)


def pixels_of(image: Image.Image) -> Pixels:
    rescale_transparent_colour(image)
    image.load()  # the TIFF and HEIC readers rotate the image here, and drop its orientation
    is_sideways, down, across = _ORIENTATIONS[_orientation_of(image)]
    shape = (image.width, image.height) if is_sideways else (image.height, image.width)
    upright = np.empty((3, *shape), np.uint8)
    as_stored = (upright.swapaxes(1, 2) if is_sideways else upright)[:, ::down, ::across]
    top = 0
    for strip in rgb_strips(image):
        for plane, colour in zip(as_stored, strip.split(), strict=True):
            plane[top : top + strip.height] = colour
        top += strip.height
    return upright


def blank_image(width: int, height: int) -> Pixels:
    return np.zeros((3, height, width), np.uint8)


@contextmanager
def _reading(data: bytes) -> Iterator[Format]:
    kind = identify(data)
    try:
        yield kind
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"it is too large: {_TOO_LARGE}") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise ImageError(f"it is a damaged {kind.name} file: {first_line(error)}") from None


def _check_size(image: Image.Image) -> None:
    """A TIFF's tiles are decoded whole, and may be larger than the image."""
    tags = getattr(image, "tag_v2", {})
    tile = tags.get(ExifTags.Base.TileWidth, 0), tags.get(ExifTags.Base.TileLength, 0)
    for subject, (width, height) in ("it has", image.size), ("its tiles have", tile):
        if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
            raise ImageError(f"{subject} {width}x{height} pixels, but {_TOO_LARGE}")


def _orientation_of(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # editors often damage this block, and viewers show the image all the same
        return 1
    return int(orientation) if orientation in _ORIENTATIONS else 1
