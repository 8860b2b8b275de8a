"""Image files in the forms that people have them in."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from eyrie.models.media.decode import decode_image
from tests.kit.tiny import to_file

# How a camera stores an upright image under each EXIF orientation.
STORED_AS = {
    1: None,
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_BEST_QUALITY = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WebP": {"lossless": True, "exact": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
    "HEIC": {"quality": -1, "chroma": 444},
}
ROUNDING = {"JPEG": 3, "AVIF": 3, "HEIC": 3}  # they store brightness and tint, not RGB


def assert_shows(file, expected, tolerance=0):
    """`expected` is [height, width, 3], or [height, width] for grey."""
    actual, expected = decode_image(file), np.atleast_3d(np.asarray(expected, np.int32))
    assert (actual.dtype, actual.shape) == (np.uint8, (3, *expected.shape[:2]))
    assert np.abs(actual.transpose(1, 2, 0) - expected).max() <= tolerance


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def patchwork(seed=0):
    """48x32, in squares of one colour each, which even a lossy format or a palette keeps."""
    return Image.fromarray(noise(4, 6, 3, seed=seed).repeat(8, 0).repeat(8, 1))


def save(image, kind, *later_frames, **options):
    options = _BEST_QUALITY.get(kind, {}) | options
    if kind != "HEIC":
        later = [frame.copy() for frame in later_frames]  # which keep their last save's options
        frames = {"save_all": True, "append_images": later} if later else {}
        return to_file(image, kind, **frames, **options)
    # Not by registering the format with Pillow, which the server must do without.
    file, heif = io.BytesIO(), pillow_heif.HeifFile()
    for frame in image, *later_frames:
        heif.add_frombytes(frame.mode, frame.size, frame.tobytes())
    heif.save(file, **options)
    return file.getvalue()


def oriented(upright, orientation, kind="PNG", **options):
    exif, turn = Image.Exif(), STORED_AS[orientation]
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright if turn is None else upright.transpose(turn)
    return save(stored, kind, exif=exif.tobytes(), **options)


def write_png(width, height, depth, colour_type, rows, **chunks):
    """For the kinds that Pillow reads but cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    file = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        named = name.encode() + body
        file += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    return file


def write_tiff(data, **tags):
    """`data` is at offset 8."""
    data += bytes(len(data) % 2)
    numbered = sorted((ExifTags.Base[name], value) for name, value in tags.items())
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in numbered)
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def icc_profile(*colorants, cmyk_lightness=None):
    """RGB with sRGB's curve and these XYZ colorants, or CMYK in which cyan gives a grey."""

    def fixed(*numbers):
        return struct.pack(f">{len(numbers)}i", *(round(n * 65536) for n in numbers))

    if colorants:
        curve = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
        kind, tags = b"mntrRGB XYZ ", {}
        for channel, xyz in zip("rgb", colorants, strict=True):
            tags |= {f"{channel}XYZ": b"XYZ \0\0\0\0" + fixed(*xyz), f"{channel}TRC": curve}
    else:
        lightness = [{0b0000: 255, 0b1000: cmyk_lightness}.get(inks, 0) for inks in range(16)]
        ramp, corners = bytes(range(256)), b"".join(bytes([each, 128, 128]) for each in lightness)
        head = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).ravel())
        kind, tags = b"prtrCMYKLab ", {"A2B0": head + ramp * 4 + corners + ramp * 3}
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), at, len(content))
        at += len(content)
    header = struct.pack(">I4xB3x12s12x4s88x", at, 2, kind, b"acsp")
    return header + table + b"".join(tags.values())
