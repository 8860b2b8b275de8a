"""Converts an image's colours to sRGB, from its ICC profile or its code points (ITU-T H.273)."""

import io
import struct
from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_Floats = NDArray[np.float64]

_MODE_OF_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_ROUNDING = 2  # levels by which the many sRGB profiles in use differ from one another

# Red, green, blue and white, as x and y. The other code points are sRGB's, or nearly so.
_D65 = (0.3127, 0.3290)
_SRGB_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), _D65)
_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65),  # BT.2020
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), (0.314, 0.351)),  # DCI-P3
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), _D65),  # Display P3
}
_D50 = np.array([0.9642, 1, 0.8249])  # the white that ICC profiles are adapted to, as XYZ
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HDR_WHITE_NITS = 203  # the brightness of paper, by ITU-R BT.2408
_HDR_KNEE = 0.75


def transform_to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns None if the image is in sRGB already, or its profile is missing or unusable."""
    if not (icc := image.info.get("icc_profile") or _profile_from_code_points(image)):
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc))
        mode = _MODE_OF_SPACE[profile.profile.xcolor_space]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, KeyError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK" or image.mode in ("CMYK", "LAB"):
        return transform if mode == image.mode else None
    if mode == "L" and Image.getmodebase(image.mode) != "L":
        return None
    return transform if _changes_colours(transform) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    greys = [(level,) * 3 for level in range(256)]
    colours = np.array([[*greys, *product((64, 128, 192), repeat=3)]], np.uint8)
    before = Image.fromarray(colours).convert(transform.input_mode)
    change = np.asarray(transform.apply(before), np.int16) - np.asarray(before.convert("RGB"))
    return bool(np.abs(change).max() > _ROUNDING)


def _profile_from_code_points(image: Image.Image) -> bytes | None:
    """An ICC profile of the simplest kind: a curve to linear light, then a matrix to XYZ."""
    codes = image.info.get("nclx_profile", {})
    primaries = _PRIMARIES.get(codes.get("color_primaries"), _SRGB_PRIMARIES)
    to_light = _TRANSFERS.get(codes.get("transfer_characteristics"), _from_srgb)
    if (primaries, to_light) == (_SRGB_PRIMARIES, _from_srgb):
        return None
    levels = (to_light(np.linspace(0, 1, 256)) * 65535).round().astype(">u2")
    curve = struct.pack(">4s4xI", b"curv", len(levels)) + levels.tobytes()
    tags = {}
    for channel, xyz in zip("rgb", _adapted_colorants(np.array(primaries)).T, strict=True):
        tags[f"{channel}XYZ"] = b"XYZ \0\0\0\0" + (xyz * 65536).round().astype(">i4").tobytes()
        tags[f"{channel}TRC"] = curve
    table, at = struct.pack(">I", len(tags)), 128 + 4 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), at, len(content))
        at += len(content)
    header = struct.pack(">I4xB3x12s12x4s88x", at, 2, b"mntrRGB XYZ ", b"acsp")
    return header + table + b"".join(tags.values())


def _adapted_colorants(chromaticities: _Floats) -> _Floats:
    """[XYZ, RGB]: the matrix under which full red, green and blue add up to D50."""
    x, y = chromaticities.T
    xyz = np.stack([x, y, 1 - x - y]) / y
    colorants, white = xyz[:, :3], xyz[:, 3]
    colorants = colorants * np.linalg.solve(colorants, white)
    gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    return np.asarray(np.linalg.inv(_BRADFORD) @ gains @ _BRADFORD @ colorants, np.float64)


def _from_srgb(signal: _Floats) -> _Floats:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: _Floats) -> _Floats:
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return _tone_map(10_000 * ratio ** (1 / 0.1593017578125))


def _from_hlg(signal: _Floats) -> _Floats:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return _tone_map(1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2)


def _tone_map(nits: _Floats) -> _Floats:
    """Highlights are pressed into the top of the range, and the rest keeps its brightness."""
    light, headroom = nits / _HDR_WHITE_NITS, 1 - _HDR_KNEE
    excess = np.maximum(light - _HDR_KNEE, 0)
    mapped: _Floats = np.minimum(light, _HDR_KNEE) + headroom * excess / (excess + headroom)
    return mapped


# Viewers show the other curves, those of ordinary video, as if they were sRGB's.
_TRANSFERS: dict[int, Callable[[_Floats], _Floats]] = {
    8: lambda linear: linear,
    16: _from_pq,
    18: _from_hlg,
}
