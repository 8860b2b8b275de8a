"""Tells an image's format from its first bytes, and opens it without decoding any pixels."""

import re
from collections.abc import Callable
from typing import NamedTuple

from PIL.Image import Image

from eyrie.models.errors import ImageError
from eyrie.models.media.containers import bmp, gif, heif, jpeg, png, tiff, webp

_HEAD_BYTES = 2048


class Pages(NamedTuple):
    """How a format holds several images. The frames of an animation are not pages."""

    find: Callable[[bytes], list[int]] = lambda data: [0]
    # Returns the page as a file of its own.
    extract: Callable[[bytes, int], bytes] = lambda data, page: data


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    signature: bytes  # a pattern for the start of the file
    reader: Callable[[bytes], Image]
    pages: Pages = Pages()

    def open(self, data: bytes, page: int = 0) -> Image:
        return self.reader(self.pages.extract(data, self.pages.find(data)[page]))


_HEIF = Pages(heif.find_pages, heif.extract_page)
_TIFF = Pages(tiff.find_pages, tiff.extract_page)

# `Image.open` is not used: some of its readers start outside programs, and it takes a damaged file
# for one of an unknown format. AVIF and HEIC share a container, with the brands mif1 and msf1.
FORMATS = (
    Format("JPEG", (".jpg", ".jpeg"), rb"\xff\xd8\xff", jpeg.open_jpeg),
    Format("PNG", (".png",), rb"\x89PNG", png.open_png),
    Format("WebP", (".webp",), rb"RIFF....WEBP", webp.open_webp),
    Format("AVIF", (".avif",), rb"....ftyp(m[is]f1(....){1,8})?avi[fs]", heif.open_avif, _HEIF),
    Format("HEIC", (".heic", ".heif"), rb"....ftyp(he[iv][cxms]|m[is]f1)", heif.open_heic, _HEIF),
    Format("GIF", (".gif",), rb"GIF8[79]a", gif.open_gif),
    Format("BMP", (".bmp",), rb"BM.{13}\0\0\0", bmp.open_bmp),
    Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", tiff.open_tiff, _TIFF),
)

_TEXT_START = rb"(?i)(\xef\xbb\xbf)?\s*"
_OTHER_FILES = {
    "empty": rb"\Z",
    "an HTML page": _TEXT_START + rb"(<[?!].*)?<(!doctype html|html|head|body)\b",
    "an SVG drawing": _TEXT_START + rb"(<[?!].*)?<svg\b",
    "a ZIP archive or an Office document": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    # WAV, FLAC, Ogg, AIFF, M4A, and MP3 or AAC with or without a tag.
    "audio, which Eyrie does not take": (
        rb"RIFF....WAVE|fLaC|OggS|FORM....AIF|....ftypM4A|ID3[\x02-\x04]|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]"
    ),
    "still in base64": rb"data:|/9j/|iVBORw0K",
}


def identify(data: bytes) -> Format:
    def starts_with(signature: bytes) -> bool:
        return re.match(signature, data[:_HEAD_BYTES], re.DOTALL) is not None

    for known in FORMATS:
        if starts_with(known.signature):
            return known
    others = (name for name, signature in _OTHER_FILES.items() if starts_with(signature))
    names = ", ".join(known.name for known in FORMATS) + ", a PDF or a video"
    raise ImageError(f"it is {next(others, 'not an image in a known format')}; send one of {names}")
