"""Decodes a picture file into the upright RGB pixels that a viewer would show."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from eyrie.models.errors import ImageError, first_line

# Listed, because some of Pillow's other decoders start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"}
MAX_PIXELS = 80_000_000


def decode_picture(data: bytes) -> Image.Image:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _to_rgb(ImageOps.exif_transpose(file))
    except UnidentifiedImageError:
        raise ImageError(f"it is not a picture in any of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise ImageError(f"it is damaged: {first_line(error)}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` alone would clip, not scale
        image = image.convert("I").point(lambda level: level / 257 + 0.5)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
