import pytest

from eyrie.models.media.formats import FORMATS
from eyrie.models.media.kinds import is_pdf, is_video
from tests.kit.images import patchwork, save


@pytest.mark.parametrize("kind", [known.name for known in FORMATS])
def test_an_image_is_neither_a_pdf_nor_a_clip_whatever_it_mentions(kind):
    file = save(patchwork(), kind, comment="%PDF-1.7")
    assert not is_pdf(file) and not is_video(file)


@pytest.mark.parametrize(
    "start", [b"\0\0\0\x20ftypisom", b"\0\0\0\x14ftypqt  ", b"\0\0\0\x08wide", b"\x1a\x45\xdf\xa3"]
)
def test_a_clip_is_known_by_its_first_bytes(start):
    assert is_video(start + bytes(32))


def test_a_pdf_may_follow_some_text_but_a_text_that_mentions_one_is_none():
    assert is_pdf(b"HTTP/1.1 200 OK\r\n\r\n%PDF-1.4\r\n%\xe2\xe3\xcf\xd3\r\n")
    assert is_pdf(b"\xef\xbb\xbf%PDF-1.7\n1 0 obj\n")
    assert not is_pdf(b"Every such file begins with %PDF-1.7 or an older version.")
