"""A PDF's pages look as they do in a viewer, or the file is refused."""

import base64
import io
import zlib

import pytest
from PIL import Image, ImageOps

from eyrie.models.errors import ImageError
from eyrie.models.media import pdf
from eyrie.models.media.kinds import is_pdf
from eyrie.models.media.pdf import PdfReader
from tests.kit.images import noise
from tests.kit.pdfs import (
    BLACK_CORNER,
    HELVETICA,
    Page,
    locked_pdf,
    pdf_of,
    scan_pdf,
    stream,
    text_page,
)

TWO_PAGES = pdf_of(text_page("One"), text_page("Two"))
# No machine is likely to have this font, or its Yi script.
ABSENT = (
    "/Subtype/Type0/BaseFont/Absent/Encoding/UniGB-UCS2-H/DescendantFonts[<</Type/Font"
    "/Subtype/CIDFontType0/BaseFont/Absent/FontDescriptor<</FontName/Absent/Flags 6>>"
    "/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 5>>>>]"
)


def render(file, index=0, side=300):
    return Image.open(io.BytesIO(PdfReader(file).render(index, side)))


def ink(image):
    """The box around all that is dark."""
    return ImageOps.invert(image.convert("L")).point(lambda level: level > 127).getbbox()


@pytest.mark.parametrize(
    ("entries", "size", "corner"),
    [
        ("", (300, 200), (0, 170, 30, 200)),
        ("/Rotate 90", (200, 300), (0, 0, 30, 30)),
        ("/Rotate 180", (300, 200), (270, 0, 300, 30)),
        ("/Rotate -90", (200, 300), (170, 270, 200, 300)),
        ("/CropBox[10 0 110 50]", (300, 150), (0, 60, 60, 150)),
        ("/UserUnit 10", (300, 200), (0, 170, 30, 200)),
    ],
)
def test_a_page_is_turned_and_cropped(entries, size, corner):
    image = render(pdf_of(Page(BLACK_CORNER, entries=entries)))
    assert (image.size, ink(image)) == (size, corner)


@pytest.mark.parametrize(
    ("box", "size"),
    [("0 0 3 2", (300, 200)), ("0 0 3000000 2000000", (300, 200)), ("0 0 3 14400", (1, 300))],
)
def test_a_page_of_any_size_is_rendered_at_the_size_asked_for(box, size):
    assert render(pdf_of(Page(box=box))).size == size


def test_a_filled_field_is_drawn_even_without_a_stored_appearance():
    field = "<</Subtype/Widget/FT/Tx/T(name)/V(Ada)/Rect[100 100 200 140]/DA(/F 20 Tf 0 g)>>"
    form = f"/AcroForm<</Fields[3 0 R]/DR<</Font<</F<</Type/Font{HELVETICA}>>>>>>>>"
    file = pdf_of(Page(entries="/Annots[3 0 R]"), extra=[field], catalog=form)
    left, top, right, bottom = ink(render(file))
    assert 100 <= left < right <= 200 and 60 <= top < bottom <= 100


def test_an_annotation_is_drawn():
    stamp = "/Annots[<</Subtype/Stamp/Rect[100 100 130 130]/AP<</N 3 0 R>>>>]"
    look = stream(BLACK_CORNER, "/Subtype/Form/BBox[0 0 30 30]")
    assert ink(render(pdf_of(Page(entries=stamp), extra=[look]))) == (100, 70, 130, 100)


def test_a_font_that_is_not_embedded_is_replaced():
    assert ink(render(pdf_of(text_page("Hello", "/Subtype/TrueType/BaseFont/NoSuchFont"))))


def test_letters_that_no_font_has_are_refused_unless_they_are_invisible():
    with pytest.raises(ImageError, match="does not embed its font 'Absent'"):
        render(pdf_of(Page("BT /F 40 Tf 20 90 Td <A000A001> Tj ET", font=ABSENT)))
    assert not ink(render(pdf_of(Page("BT /F 40 Tf 3 Tr <A000A001> Tj ET", font=ABSENT))))


def test_a_scan_is_kept_as_a_jpeg_and_text_without_loss():
    Image.fromarray(noise(800, 800, 3)).save(file := io.BytesIO(), "PDF", quality=95)
    assert render(file.getvalue(), side=1200).format == "JPEG"
    assert render(TWO_PAGES, side=1200).format == "PNG"


@pytest.mark.parametrize(
    "file",
    [
        b"HTTP/1.1 200 OK\r\n\r\n" + TWO_PAGES,
        TWO_PAGES + bytes(5000),
        TWO_PAGES.removesuffix(b"%%EOF\n"),
        TWO_PAGES.replace(b"00000 n", b"junk"),
    ],
    ids=["text before", "padding", "no end marker", "bad table"],
)
def test_a_file_whose_pages_are_whole_is_read(file):
    assert is_pdf(file)
    assert render(file, 1).tobytes() == render(TWO_PAGES, 1).tobytes()


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (locked_pdf(), "needs a password"),
        (TWO_PAGES[: TWO_PAGES.rindex(b"endstream") - 9], "whose end is missing"),
        (b"%PDF-1.7\nnothing", "a damaged PDF"),
        (pdf_of(Page(), catalog="/NeedsRendering true/AcroForm<</XFA[]>>"), "XFA form"),
    ],
    ids=["password", "truncated", "junk", "XFA"],
)
def test_a_file_that_cannot_be_shown_is_refused_by_name(file, cause):
    with pytest.raises(ImageError, match=cause):
        PdfReader(file)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_picture_that_would_be_drawn_black_for_lack_of_memory_is_refused(monkeypatch, mode):
    def scan(width, **options):
        Image.new(mode, (width, 10)).save(file := io.BytesIO(), "PDF", **options)
        return file.getvalue()

    monkeypatch.setattr(pdf, "MAX_PROGRESSIVE_PIXELS", 100)
    assert render(scan(11)) and render(scan(10, progressive=True))
    with pytest.raises(ImageError, match="progressive JPEG of 11x10 pixels, and the limit is 100"):
        PdfReader(scan(11, progressive=True))


@pytest.mark.parametrize(
    ("pack", "filters", "encrypted"),
    [
        (bytes, "/DCTDecode", True),
        (zlib.compress, "/FlateDecode/DCTDecode", False),
        (lambda data: base64.a85encode(data) + b"~>", "/A85/DCT", False),
    ],
    ids=["encrypted", "Flate", "ASCII85"],
)
def test_such_a_picture_is_refused_however_it_is_stored(monkeypatch, pack, filters, encrypted):
    def scan(width, **options):
        Image.new("RGB", (width, 10), "gray").save(file := io.BytesIO(), "JPEG", **options)
        return scan_pdf(pack(file.getvalue()), (width, 10), filters, encrypted=encrypted)

    monkeypatch.setattr(pdf, "MAX_PROGRESSIVE_PIXELS", 100)
    for allowed in scan(11), scan(10, progressive=True):
        assert render(allowed).getpixel((150, 100)) == (128, 128, 128)
    with pytest.raises(ImageError, match="progressive JPEG of 11x10 pixels, and the limit is 100"):
        render(scan(11, progressive=True))


def test_a_page_whose_content_was_lost_is_refused_and_not_left_blank():
    start, end = TWO_PAGES.index(b"6 0 obj"), TWO_PAGES.index(b"xref")
    with pytest.raises(ImageError, match="content is missing"):
        render(TWO_PAGES[:start] + TWO_PAGES[end:], 1)
