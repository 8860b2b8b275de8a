"""WebP: a RIFF file, whose chunks of metadata mostly follow the pixels."""

import io
import struct
from collections.abc import Iterator

from PIL.Image import Image
from PIL.WebPImagePlugin import WebPImageFile

_HEADER_BYTES = 12
_PIXEL_CHUNKS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF")
_METADATA_CHUNKS = {b"ICCP": "icc_profile", b"EXIF": "exif", b"XMP ": "xmp"}


def open_webp(data: bytes) -> Image:
    pixels, info = bytearray(b"WEBP"), dict[str, bytes]()
    for kind, body in _whole_chunks(data):
        if kind in _PIXEL_CHUNKS:
            pixels += struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)
        elif kind in _METADATA_CHUNKS:
            info.setdefault(_METADATA_CHUNKS[kind], body)
    image = WebPImageFile(io.BytesIO(struct.pack("<4sI", b"RIFF", len(pixels)) + pixels))
    image.info.update(info.items())
    return image


def _whole_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, end_of_riff = _HEADER_BYTES, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while start + 8 <= end_of_riff:
        kind, length = struct.unpack_from("<4sI", data, start)
        if (end := start + 8 + length) <= len(data):
            yield kind, data[start + 8 : end]
        start = end + length % 2
