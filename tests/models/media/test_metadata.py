"""What a file holds beside its pixels never gets it refused, and nothing visible is dropped."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, TiffImagePlugin

from eyrie.deploy.client.image_files import file_of
from eyrie.models.errors import ImageError
from eyrie.models.media import backgrounds
from eyrie.models.media.decode import count_pages, decode_image
from tests.kit.images import (
    ROUNDING,
    assert_shows,
    icc_profile,
    noise,
    patchwork,
    save,
    write_png,
)

CLEAN, SECOND = patchwork(), patchwork(seed=1)
WITH_PROFILES = ["JPEG", "PNG", "WebP", "AVIF", "HEIC", "TIFF"]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("kind", ["TIFF", "HEIC"])
def test_each_page_is_read(kind):
    file = save(CLEAN, kind, SECOND)
    assert count_pages(file) == 2
    error = decode_image(file, 1).transpose(1, 2, 0) - np.asarray(SECOND, int)
    assert np.abs(error).max() <= ROUNDING.get(kind, 0)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WebP", "AVIF", "MPO"])
def test_the_frames_of_an_animation_are_not_pages(kind):
    assert count_pages(save(CLEAN, kind, SECOND)) == 1


def test_thumbnails_are_not_pages():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, is_reduced in (CLEAN.reduce(4), 1), (CLEAN, 0), (CLEAN.reduce(2), 1):
            image.save(writer, "TIFF", tiffinfo={254: is_reduced})
            writer.newFrame()
    assert count_pages(file.getvalue()) == 1
    assert_shows(file.getvalue(), CLEAN)
    assert count_pages(save(CLEAN.resize((192, 128)), "HEIC", thumbnails=[64])) == 1


def test_a_client_sends_every_page_of_an_image_that_it_has_not_changed():
    opened = Image.open(io.BytesIO(save(CLEAN, "TIFF", SECOND)))
    assert count_pages(file_of(opened)) == 2
    opened.seek(1)
    assert count_pages(file_of(opened)) == 1
    assert_shows(file_of(opened), SECOND)


def png_with(**chunks):
    return write_png(*CLEAN.size, 8, 2, map(bytes, np.asarray(CLEAN).reshape(32, -1)), **chunks)


@pytest.mark.parametrize(
    "chunks",
    [
        {"iCCP": b"big\0\0" + zlib.compress(SRGB + bytes(1_200_000))},
        {"iCCP": b"damaged\0\7nonsense"},
        {"zTXt": b"workflow\0\0" + zlib.compress(bytes(2 << 20))},
        {"iTXt": b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * (2 << 20))},
        {"pHYs": b"short", "gAMA": b"", "sRGB": b""},
    ],
    ids=["large profile", "damaged profile", "large text", "large XMP", "short chunks"],
)
def test_a_pngs_metadata_never_decides_whether_it_is_read(chunks):
    assert_shows(png_with(**chunks), CLEAN)


def test_metadata_that_inflates_without_end_takes_bounded_memory():
    file = png_with(iCCP=b"bomb\0\0" + zlib.compress(bytes(128 << 20), 1))
    tracemalloc.start()
    assert_shows(file, CLEAN)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 20


@pytest.mark.parametrize(
    "segment",
    [b"\xe0JFIF\0", b"\xe2ICC_PROFILE\0", b"\xe2MPF\0II*\0\xff", b"\xedPhotoshop 3.0\08BIM"],
)
def test_a_jpegs_damaged_segment_is_ignored(segment):
    file = save(CLEAN, "JPEG")
    damaged = b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:]
    assert (decode_image(file[:2] + damaged + file[2:]) == decode_image(file)).all()


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_pixels(options):
    for seed in range(8):
        file = save(Image.fromarray(noise(32, 48, 3, seed=seed)), "JPEG", quality=80, **options)
        for length in -1, -2:
            assert (decode_image(file[:length]) == decode_image(file)).all()
        for length in -12, -200, file.rindex(b"\xff\xda"):
            with pytest.raises(ImageError, match="a damaged JPEG file"):
                decode_image(file[:length])


def test_a_png_may_lack_its_last_chunk():
    assert_shows(save(CLEAN, "PNG")[:-12], CLEAN)


def writing(colour, ground=(0, 0, 0, 0)):
    image = Image.new("RGBA", (96, 32), ground)
    ImageDraw.Draw(image).text((4, 4), "Total 12", colour, font_size=20)
    return image


def laid_on(colour, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


@pytest.mark.parametrize(
    ("ink", "ground"), [("white", "black"), ("#eee", "black"), ("black", "white"), ("red", "white")]
)
def test_writing_on_a_transparent_ground_is_laid_where_it_shows(ink, ground):
    assert_shows(save(writing(ink), "PNG"), laid_on(ground, writing(ink)))


def test_dark_writing_among_light_rules_stays_on_white():
    table = Image.new("RGBA", (800, 300))
    draw = ImageDraw.Draw(table)
    for top in range(0, 300, 30):
        draw.line((0, top, 800, top), "#ddd")
        draw.text((10, top + 10), "Tea", "#555")
    assert_shows(save(table, "PNG"), laid_on("white", table))


def test_light_writing_beside_some_dark_is_laid_on_grey():
    both = Image.new("RGBA", (200, 60))
    ImageDraw.Draw(both).text((5, 5), "The total is forty-two", "white")
    ImageDraw.Draw(both).text((5, 35), "Tax", "black")
    assert_shows(save(both, "PNG"), laid_on(backgrounds.GREY, both))


def test_a_white_card_with_round_corners_stays_on_white():
    card = writing("black", ground="white")
    ImageDraw.Draw(mask := Image.new("L", card.size)).rounded_rectangle((0, 0, 95, 31), 8, 255)
    card.putalpha(mask)
    assert_shows(save(card, "PNG"), laid_on("white", card))


# The columns of Display P3's matrix to XYZ, as its published profile has them.
P3 = icc_profile((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
IN_P3, IN_SRGB = (200, 100, 50), (215, 93, 31)


@pytest.mark.parametrize("kind", WITH_PROFILES)
def test_a_wide_gamut_is_converted_to_srgb(kind):
    file = save(Image.new("RGB", (16, 16), IN_P3), kind, icc_profile=P3)
    assert_shows(file, Image.new("RGB", (16, 16), IN_SRGB), 1 + ROUNDING.get(kind, 0))


def test_a_gamut_that_is_given_by_code_points_is_converted_too():
    file = write_png(1, 1, 8, 2, [bytes(IN_P3)], cICP=bytes([12, 13, 0, 1]))
    assert_shows(file, [[IN_SRGB]], 1)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_converted_by_its_profile(kind):
    inks = Image.new("CMYK", (16, 16), (255, 0, 0, 0))
    grey_for_cyan = save(inks, kind, icc_profile=icc_profile(cmyk_lightness=128))
    assert_shows(grey_for_cyan, np.full((16, 16), 119), 3)
    assert_shows(save(inks, kind), Image.new("RGB", (16, 16), "cyan"), 3)


@pytest.mark.parametrize("profile", [SRGB, b"nonsense", icc_profile(cmyk_lightness=128)], ids=len)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_srgb_or_a_useless_profile_keeps_the_pixels(kind, profile):
    tagged = decode_image(save(CLEAN, kind, icc_profile=profile))
    assert (tagged == decode_image(save(CLEAN, kind))).all()
