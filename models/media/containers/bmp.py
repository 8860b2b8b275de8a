"""BMP, whose fifth kind of header may point to a colour profile that Pillow does not read."""

import io
import struct

from PIL.BmpImagePlugin import BmpImageFile
from PIL.Image import Image

_FILE_HEADER_BYTES = 14
_V5_HEADER = struct.Struct("<I52x4s52xII4x")  # its size, the colour space, and the profile's place
_EMBEDDED = b"DEBM"


def open_bmp(data: bytes) -> Image:
    image = BmpImageFile(io.BytesIO(data))
    header = data[_FILE_HEADER_BYTES : _FILE_HEADER_BYTES + _V5_HEADER.size]
    size, colour_space, offset, length = _V5_HEADER.unpack(header.ljust(_V5_HEADER.size))
    if (size, colour_space) == (_V5_HEADER.size, _EMBEDDED):
        start = _FILE_HEADER_BYTES + offset
        image.info["icc_profile"] = data[start : start + length]
    return image
