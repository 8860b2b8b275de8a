"""Every form of an image gives the pixels of its clean copy."""

import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from pillow_heif import HeifImageFile

from eyrie.deploy.client.image_files import file_of
from eyrie.models.errors import ImageError
from eyrie.models.media import strips
from eyrie.models.media.decode import decode_image
from eyrie.models.media.formats import FORMATS, identify
from tests.kit.images import (
    ROUNDING,
    STORED_AS,
    assert_shows,
    noise,
    oriented,
    patchwork,
    save,
    write_png,
    write_tiff,
)

KINDS = [known.name for known in FORMATS]
CLEAN = patchwork()
RAMP = np.arange(256, dtype=np.uint16)[None].repeat(2, 0)


@pytest.fixture(autouse=True)
def several_strips(request, monkeypatch):
    if "megapixel" not in request.node.name:
        monkeypatch.setattr(strips, "_STRIP_PIXELS", 240)


def on_white(colour, alpha):
    opacity = alpha[..., None] / 255
    return (np.atleast_3d(colour) * opacity + 255 * (1 - opacity)).round()


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_same_pixels(kind):
    assert identify(save(CLEAN, kind)).name == kind
    assert_shows(save(CLEAN, kind), CLEAN, ROUNDING.get(kind, 0))


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "CMYK", {"progressive": True}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "RGB", {"big_tiff": True}),
        ("GIF", "RGB", {"interlace": True}),
        ("BMP", "RGBA", {}),
    ],
    ids=str,
)
def test_a_formats_variants_give_the_same_pixels(kind, mode, options):
    assert_shows(save(CLEAN.convert(mode), kind, **options), CLEAN, ROUNDING.get(kind, 0))


@pytest.mark.parametrize("kind", ["AVIF", "HEIC"])
def test_avif_and_heic_are_told_apart_under_the_brand_that_they_share(kind):
    file = save(CLEAN, kind)
    assert_shows(file[:8] + b"mif1" + file[12:], CLEAN, ROUNDING[kind])


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (200, 1), (1, 200)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_smallest_and_thinnest_images_keep_their_shape(kind, size):
    image = Image.new("RGB", size, (200, 100, 50))
    assert_shows(save(image, kind), image, ROUNDING.get(kind, 0))


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "AVIF", "HEIC", "TIFF"])
def test_an_orientation_is_applied_exactly_once(kind, orientation):
    file, tolerance = oriented(CLEAN, orientation, kind), ROUNDING.get(kind, 0)
    assert_shows(file, CLEAN, tolerance)
    opened = (HeifImageFile if kind == "HEIC" else Image.open)(io.BytesIO(file))
    assert_shows(file_of(opened), CLEAN, tolerance)
    opened.load()
    assert_shows(file_of(opened), CLEAN, tolerance)


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_on_disk_is_turned_once_too(tmp_path, compression, mode, orientation):
    upright, path = CLEAN.convert(mode), tmp_path / "scan.tif"
    path.write_bytes(oriented(upright, orientation, "TIFF", compression=compression))
    with Image.open(path) as opened:
        for image in path, opened:
            assert_shows(file_of(image), upright.convert("RGB"))


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_a_damaged_or_senseless_orientation_is_ignored():
    senseless = Image.Exif()
    senseless[ExifTags.Base.Orientation] = 9
    for exif in senseless.tobytes(), b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0":
        for kind in "JPEG", "PNG", "WebP":
            assert_shows(save(CLEAN, kind, exif=exif), CLEAN, ROUNDING.get(kind, 0))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "RGBA") for kind in ("PNG", "WebP", "AVIF", "HEIC", "TIFF")]
    + [("PNG", "LA"), ("TIFF", "LA")],
)
def test_an_alpha_channel_is_laid_on_white(kind, mode):
    colour, alpha = noise(32, 48, len(mode) - 1), noise(32, 48, seed=1)
    alpha[:10], alpha[-10:] = 0, 255
    file = save(Image.fromarray(np.dstack([colour, alpha])), kind)
    assert_shows(file, on_white(colour, alpha), ROUNDING.get(kind, 0))
    assert (decode_image(file)[:, :10] == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palettes_transparent_entry_is_white(kind):
    indices, palette = noise(32, 48) % 4, noise(4, 3, seed=1)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    expected = on_white(palette[indices], np.where(indices == 2, 0, 255))
    assert_shows(save(image, kind, transparency=2), expected)


def test_a_palette_may_have_an_alpha_for_each_entry():
    indices, palette, alphas = noise(32, 48), noise(256, 3, seed=1), noise(256, seed=2)
    alphas[:100] = 0
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    file = save(image, "PNG", transparency=alphas.tobytes())
    assert_shows(file, on_white(palette[indices], alphas[indices]))


@pytest.mark.parametrize(
    ("depth", "num_channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]
)
def test_a_transparent_colour_is_white_at_every_depth(depth, num_channels):
    top = 2**depth - 1
    levels = np.array([0, top // 3, top // 3 * 2, top])
    samples = levels[noise(32, 48, num_channels) % 4]
    hidden = levels[[2 if depth > 1 else 3, 0, 1][:num_channels]]  # never all of the dark ones
    bits = (samples[..., None] >> np.arange(depth)[::-1] & 1).reshape(32, -1)
    rows, colour_type = map(bytes, np.packbits(bits, 1)), num_channels - 1
    file = write_png(48, 32, depth, colour_type, rows, tRNS=hidden.astype(">u2").tobytes())
    expected = on_white(samples * 255 / top, np.where((samples == hidden).all(-1), 0, 255))
    assert_shows(file, expected)
    opened = Image.open(io.BytesIO(file))
    for _ in "unloaded", "sent before":
        assert_shows(file_of(opened), expected)


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_and_not_clipped(kind, dtype):
    image = Image.fromarray((RAMP * 257).astype(dtype))
    file = save(image, kind)
    assert file.startswith(b"MM") == (dtype == ">u2")
    assert_shows(file, RAMP)
    assert_shows(file_of(image), RAMP)


def test_a_dark_sixteen_bit_image_stays_dark():
    assert_shows(save(Image.fromarray(RAMP), "PNG"), (RAMP / 257).round())


def test_a_deep_heic_is_scaled():
    ramp = RAMP.repeat(32, 0)
    assert_shows(save(Image.fromarray(ramp * 257), "HEIC"), ramp, 1)


@pytest.mark.parametrize(("depth", "black_is_zero"), [(12, True), (16, False)])
def test_a_tiff_may_have_twelve_bits_or_count_down_from_white(depth, black_is_zero):
    levels = (RAMP[0] / 255 * (2**depth - 1)).round().astype("<u2")
    if depth == 12:
        data = bytes.fromhex("".join(f"{level:03x}" for level in levels))
    else:
        data = levels.tobytes()
    shape = {"ImageWidth": 256, "ImageLength": 1, "BitsPerSample": depth}
    strips = {"StripOffsets": 8, "StripByteCounts": len(data)}
    file = write_tiff(data, **shape, **strips, PhotometricInterpretation=black_is_zero)
    assert_shows(file, RAMP[:1] if black_is_zero else 255 - RAMP[:1])


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("i4", 0, 255), ("i4", 0, 65535), ("i4", -255, 255), ("f4", 0, 1), ("f4", 0, 255)],
)
def test_thirty_two_bits_are_scaled_by_the_range_that_they_fit(dtype, black, white):
    values = black + RAMP.astype(float) * (white - black) / 255
    assert_shows(save(Image.fromarray(values.astype(dtype)), "TIFF"), RAMP)


@pytest.mark.filterwarnings("error")
def test_floats_that_are_not_numbers_spoil_no_others():
    values = np.array([[np.nan, -np.inf, 0.2, np.inf]], np.float32)
    assert_shows(save(Image.fromarray(values), "TIFF"), [[0, 0, 51, 255]])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WebP", "AVIF", "HEIC", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    options = {"GIF": {"disposal": 2}, "MPO": {"quality": 100, "subsampling": 0}}.get(kind, {})
    file = save(CLEAN, kind, patchwork(seed=1), **options)
    assert_shows(file, CLEAN, ROUNDING.get("JPEG" if kind == "MPO" else kind, 0))


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_client_can_send_every_mode(mode):
    grey = CLEAN.convert("L")
    if mode.startswith("I;16"):
        order = {"B": ">", "N": "="}.get(mode[-1], "<")
        deep = np.asarray(grey, np.uint16) * 257
        image = Image.frombytes(mode, grey.size, deep.astype(f"{order}u2").tobytes())
    elif mode == "1":
        grey = (image := grey.convert("1")).convert("L")
    else:
        by_way_of = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, "L")
        image = grey.convert(by_way_of).convert(mode)
    assert_shows(file_of(image), grey, 1 if mode == "LAB" else 0)


def test_a_client_sends_a_file_untouched(tmp_path):
    (path := tmp_path / "photo").write_bytes(file := save(CLEAN, "HEIC"))
    assert [file_of(given) for given in (file, bytearray(file), path, str(path))] == [file] * 4


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated File")
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_refused_by_its_formats_name(kind):
    file = save(Image.fromarray(noise(32, 48, 3)), kind)
    for length in 20, len(file) // 2:
        with pytest.raises(ImageError, match=f"a damaged {kind} file"):
            decode_image(file[:length])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_with_wrong_bytes_gives_pixels_or_a_refusal(kind):
    clean, chance = save(CLEAN.resize((12, 8)), kind), random.Random(0)
    for _ in range(40):
        file = bytearray(clean)
        file[chance.randrange(len(file))] ^= 1 << chance.randrange(8)
        try:
            assert decode_image(bytes(file)).shape[0] == 3
        except ImageError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html><svg/>", "an HTML page"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg/>', "an SVG drawing"),
        (b'<?xml version="1.0"?><Error/>', "not an image in a known format"),
        (b'{"error": 1}', "not an image in a known format"),
        (b"PK\x03\x04", "a ZIP archive or an Office document"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image in a known format"),
        (b"\xff\x0a\0", "a JPEG XL image"),
        (save(CLEAN, "JPEG2000"), "not an image in a known format"),
        (save(CLEAN, "PPM"), "not an image in a known format"),
        (save(CLEAN, "ICO"), "not an image in a known format"),
        (b"\0\0\0\x18ftypmp42", "not an image in a known format"),
        (b"iVBORw0KGgo", "still in base64"),
        (b"BMW is a maker of cars", "not an image in a known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(data, name):
    with pytest.raises(ImageError, match=f"it is {name}; send one of JPEG, PNG, WebP, AVIF, HEIC"):
        decode_image(data)


def claiming(kind, side):
    """A small file whose header says that it is a large square."""
    file = save(Image.new("RGB", (64, 64), "red"), kind)
    match kind:
        case "PNG":
            return write_png(side, side, 8, 2, [])
        case "TIFF":
            return write_tiff(b"", ImageWidth=side, ImageLength=side, StripOffsets=8)
        case "GIF":  # with a frame that is to be wiped afterwards
            size = struct.pack("<HH", side, side)
            wiped = b"!\xf9\x04\x08\0\0\0\0"
            return b"GIF89a" + size + bytes(3) + wiped + b",\0\0\0\0" + size + b"\0\x08\0;"
        case "JPEG":
            at, size = file.index(b"\xff\xc0") + 5, struct.pack(">HH", side, side)
        case "WebP":
            at, size = 21, struct.pack("<I", (side - 1) * (1 + (1 << 14)))
        case "BMP":
            at, size = 18, struct.pack("<II", side, side)
        case _:
            at, size = file.index(b"ispe") + 8, struct.pack(">II", side, side)
    return file[:at] + size + file[at + len(size) :]


def with_one_tile(side):
    data = zlib.compress(bytes(4096))
    tiles = {"TileWidth": side, "TileLength": side, "TileOffsets": 8, "TileByteCounts": len(data)}
    grey = {"BitsPerSample": 8, "PhotometricInterpretation": 1, "Compression": 8}
    return write_tiff(data, ImageWidth=16, ImageLength=16, **grey, **tiles)


REFUSE_AND_MEASURE = """
import pathlib, re, sys
from eyrie.models.media.decode import ImageError, decode_image

def peak_kib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

before = peak_kib()
for path in sys.argv[1:]:
    try:
        decode_image(pathlib.Path(path).read_bytes())
    except ImageError as error:
        print(peak_kib() - before, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
def test_too_many_pixels_are_refused_before_memory_is_taken_for_them(tmp_path):
    files = {f"{kind}-{side}": claiming(kind, side) for kind in KINDS for side in (13000, 16000)}
    files |= {"tile": with_one_tile(16000), "thread": write_png(1, 100_001, 8, 0, [])}
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    command = [sys.executable, "-c", REFUSE_AND_MEASURE, *(tmp_path / name for name in files)]
    lines = subprocess.check_output(command, text=True).splitlines()
    for name, line in zip(files, lines, strict=True):
        assert "the limit is 120,000,000 pixels, and 100,000 a side" in line, name
        assert int(line.split()[0]) < 32 << 10, name


def test_a_tile_may_be_larger_than_its_image():
    assert_shows(with_one_tile(64), np.zeros((16, 16)))


@pytest.mark.filterwarnings("error")
def test_a_fifty_megapixel_photo_passes_without_a_warning():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = save(Image.new("RGB", (8160, 6144), (200, 100, 50)), "JPEG", exif=exif)
    pixels = decode_image(file)
    assert pixels.shape == (3, 8160, 6144)
    assert np.abs(pixels[:, ::97, ::97].T - np.array([200, 100, 50])).max() <= ROUNDING["JPEG"]


def test_the_client_loads_no_model_library():
    heavy = "{'aiohttp', 'ray', 'torch', 'transformers'} & set(sys.modules)"
    script = f"import sys, eyrie; assert 'PIL' not in sys.modules; eyrie.Client; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
