"""Turns any of Pillow's modes into opaque, 8-bit sRGB."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageCms import ImageCmsTransform

from eyrie.models.media.backgrounds import choose_background
from eyrie.models.media.profiles import transform_to_srgb
from eyrie.models.media.strips import strips

_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
_WHITE_IS_ZERO = 0


class _Levels(NamedTuple):
    black: float
    white: float


def rgb_strips(image: Image.Image) -> Iterator[Image.Image]:
    """The image's strips in sRGB, from top to bottom."""
    levels, transform = _levels_of(image), transform_to_srgb(image)

    def converted() -> Iterator[Image.Image]:
        for strip in strips(image):
            yield _to_srgb(_to_eight_bits(strip, levels) if levels else strip, transform)

    if not image.has_transparency_data:
        yield from converted()
        return
    background = choose_background(converted())
    for strip in converted():
        ground = Image.new("RGBA", strip.size, background)
        yield Image.alpha_composite(ground, strip.convert("RGBA")).convert("RGB")


def rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not its tRNS colour. Call before loading."""
    colour = image.info.get("transparency")
    stored_as = next((tile.args for tile in getattr(image, "tile", ())), None)
    if isinstance(colour, tuple) and (stored_as == "RGB;16B" or max(colour) > 255):
        image.info["transparency"] = tuple(level >> 8 for level in colour)
    elif isinstance(colour, int) and stored_as in ("L;2", "L;4"):
        image.info["transparency"] = colour * (85 if stored_as == "L;2" else 17)


def _levels_of(image: Image.Image) -> _Levels | None:
    """The black and white levels of grey that has more than 8 bits, which Pillow would clip."""
    if image.mode in ("I", "F"):
        return _guess_levels(image)
    if not image.mode.startswith("I;16"):
        return None
    tags = getattr(image, "tag_v2", {})  # a TIFF may have 12 bits, or count down from white
    top = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return _Levels(top, 0) if is_inverted else _Levels(0, top)


def _guess_levels(image: Image.Image) -> _Levels:
    """32-bit grey has no agreed range. Take the first usual one that fits, or the values' own."""
    low, high = np.inf, -np.inf
    for values in map(np.asarray, strips(image)):
        if (finite := values[np.isfinite(values)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    # Filters leave floats a little outside their range.
    whites, slack = ((1, 255, 65535), 0.1) if image.mode == "F" else ((255, 65535), 0)
    for white in whites:
        if -slack * white <= low and high <= (1 + slack) * white:
            return _Levels(0, white)
    return _Levels(low, high if high > low else np.inf)


def _to_eight_bits(strip: Image.Image, levels: _Levels) -> Image.Image:
    values = np.asarray(strip).astype(np.float64)
    scaled = (values - levels.black) * (255 / (levels.white - levels.black))
    if levels.white != 255:  # that range is cut to whole numbers, as Pillow does it
        scaled = scaled.round()
    grey = np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)
    if (transparent := strip.info.get("transparency")) is not None:
        grey = np.dstack([grey, (values != transparent) * np.uint8(255)])
    return Image.fromarray(grey)


def _to_srgb(strip: Image.Image, transform: ImageCmsTransform | None) -> Image.Image:
    """Returns RGBA if the strip has transparency, and otherwise RGB."""
    if strip.mode in _STRAIGHT_ALPHA:
        strip = strip.convert(_STRAIGHT_ALPHA[strip.mode])
    if strip.has_transparency_data:
        strip = strip.convert("RGBA")
    if transform is None:
        return strip if strip.mode == "RGBA" else strip.convert("RGB")
    converted = transform.apply(strip.convert(transform.input_mode))
    if strip.mode == "RGBA":
        converted.putalpha(strip.getchannel("A"))
    return converted
