"""JPEG: a run of segments that each begin with a marker, and scans that hold the pixels."""

import io
import random
import re
from collections.abc import Iterator
from typing import NamedTuple

from PIL.Image import Image
from PIL.JpegImagePlugin import JpegImageFile

from eyrie.models.media.strips import strips

_START, _END, _START_OF_SCAN = b"\xff\xd8", b"\xff\xd9", 0xDA
_SEGMENT_MARKER = re.compile(rb"\xff[^\0\1\xd0-\xd9\xff]")
_METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)
_COLOUR_MODEL = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)  # the decoder needs these two
_EXIF, _XMP, _ICC = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"

# Arbitrary scan data, in case the decoder wants more. It may first want any of 8 restart markers.
_NOISE = bytes(random.Random(0).choices(range(0xFF), k=256))
_MORE_DATA = _NOISE + b"".join(bytes([0xFF, 0xD0 + number]) + _NOISE for number in range(8))


class _Segment(NamedTuple):
    marker: int
    body: bytes
    start: int
    end: int


def open_jpeg(data: bytes) -> Image:
    """Opens the first image.

    Later ones are previews, gain maps or the other half of a stereo pair.
    """
    file, info, profile_pieces = io.BytesIO(), dict[str, bytes](), {}
    file.write(_START)
    for marker, body, start, end in _segments(data):
        if marker == _START_OF_SCAN:
            file.write(memoryview(data)[start:])
            break
        if marker not in _METADATA_MARKERS or _COLOUR_MODEL.match(body):
            file.write(data[start:end])
        elif body.startswith(_EXIF):
            info.setdefault("exif", body)
        elif body.startswith(_XMP):
            info.setdefault("xmp", body.removeprefix(_XMP))
        elif body.startswith(_ICC):  # then this piece's number, and how many there are
            piece = body.removeprefix(_ICC)
            profile_pieces[piece[:1]] = piece[2:]
    if profile_pieces:
        info["icc_profile"] = b"".join(piece for _, piece in sorted(profile_pieces.items()))
    image = _EndMarkerOptional(file.getvalue())
    image.info.update(info.items())
    return image


class _EndMarkerOptional(JpegImageFile):
    """libjpeg waits for the end marker, and once it has one, makes up any pixels that are missing.

    So the marker is supplied, and the file is then checked: it is whole if it has all of its scans,
    and if more data before the marker would have changed no pixel.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self._lacks_end = data, False
        super().__init__(io.BytesIO(data))

    def load_read(self, read_bytes: int) -> bytes:
        if (piece := super().load_read(read_bytes)) or self._lacks_end:
            return piece
        self._lacks_end = True
        return _END

    def load_end(self) -> None:
        if self._lacks_end and not (self._has_every_scan() and self._needs_no_more_data()):
            raise OSError("image file is truncated")

    def _has_every_scan(self) -> bool:
        """Each scan has some of the bits of some of the 64 coefficients of some components."""
        finished = set[tuple[int, int]]()
        for marker, body, _, _ in _segments(self._data):
            if marker == _START_OF_SCAN and len(body) >= 6 and body[-1] & 0xF == 0:
                components, first, last = set(body[1:-3:2]), body[-3], min(body[-2], 63)
                finished.update((c, n) for c in components for n in range(first, last + 1))
        return len(finished) >= 64 * self.layers

    def _needs_no_more_data(self) -> bool:
        longer = JpegImageFile(io.BytesIO(self._data.rstrip(b"\xff") + _MORE_DATA + _END))
        pairs = zip(strips(self), strips(longer), strict=True)
        return all(own.tobytes() == other.tobytes() for own, other in pairs)


def _segments(data: bytes) -> Iterator[_Segment]:
    end = 0
    while found := _SEGMENT_MARKER.search(data, end):
        start = found.start()
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        yield _Segment(data[start + 1], data[start + 4 : end], start, end)
