import numpy as np
import pytest
from PIL import Image

from eyrie.models.errors import ImageError
from eyrie.models.pictures import FORMATS, decode_picture
from tests.kit.tiny import WIDE, to_file


@pytest.mark.parametrize("kind", FORMATS)
def test_every_listed_format_decodes(kind):
    decoded = decode_picture(to_file(Image.new("RGB", (9, 7), (200, 100, 50)), kind))
    assert (decoded.mode, decoded.size) == ("RGB", (9, 7))
    assert decoded.getpixel((4, 3)) == pytest.approx((200, 100, 50), abs=6)


def test_a_sideways_photo_is_turned_upright():
    upright, exif = decode_picture(WIDE), Image.Exif()
    exif[0x0112] = 6
    sideways = to_file(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode_picture(sideways).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})], ids=str
)
def test_transparency_is_laid_on_white(mode, options):
    file = to_file(Image.new(mode, (2, 2)), **options)
    assert decode_picture(file).getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bits_are_scaled_and_not_clipped():
    ramp = Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None])
    assert np.asarray(decode_picture(to_file(ramp)))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (WIDE[:200], "damaged"),
        (to_file(Image.new("1", (9000, 9000))), "more than 80,000,000 pixels"),
    ],
    ids=["empty", "postscript", "cut short", "huge"],
)
def test_an_unusable_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        decode_picture(data)
