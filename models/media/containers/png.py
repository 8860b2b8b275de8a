"""PNG: a run of chunks, of which five kinds make up the pixels."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL.Image import Image
from PIL.PngImagePlugin import PngImageFile

_SIGNATURE_BYTES = 8
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING_TEXTS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_MAX_INFLATED_BYTES = 16 << 20


def open_png(data: bytes) -> Image:
    """For an animation, this opens the image that viewers without animation show."""
    file, metadata, texts = io.BytesIO(), {}, {}
    file.write(data[:_SIGNATURE_BYTES])
    for kind, chunk in _chunks(data):
        body = chunk[8:-4]
        if kind in _PIXEL_CHUNKS:
            file.write(chunk)
        elif kind in (b"iCCP", b"cICP", b"eXIf"):
            metadata[kind] = bytes(body)
        elif kind in _TEXT_CHUNKS:
            keyword = bytes(body[:80]).partition(b"\0")[0]
            if keyword in _ORIENTING_TEXTS:
                texts[keyword] = kind, bytes(body[len(keyword) + 1 :])
    file.seek(0)
    image = PngImageFile(file)
    image.info.update({keyword.decode(): _read_text(*text) for keyword, text in texts.items()})
    if exif := metadata.get(b"eXIf"):
        image.info["exif"] = exif
    if named_profile := metadata.get(b"iCCP"):
        image.info["icc_profile"] = _inflate(named_profile.partition(b"\0")[2][1:])
    if len(codes := metadata.get(b"cICP", b"")) == 4:
        image.info["nclx_profile"] = {
            "color_primaries": codes[0],
            "transfer_characteristics": codes[1],
        }
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk with its length, kind and checksum. The last one may be cut short."""
    start, kind, view = _SIGNATURE_BYTES, b"", memoryview(data)
    while start + 8 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, view[start : start + length + 12]
        start += length + 12


def _read_text(kind: bytes, after_keyword: bytes) -> str:
    text = after_keyword
    if kind == b"zTXt":
        text = _inflate(after_keyword[1:])
    elif kind == b"iTXt":  # a flag and a method of compression, then a language and a translation
        text = after_keyword[2:].split(b"\0", 2)[-1]
        text = _inflate(text) if after_keyword.startswith(b"\1") else text
    return text.decode("latin-1")


def _inflate(stream: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(stream, _MAX_INFLATED_BYTES)
    except zlib.error:
        return b""
