"""Renders a PDF's pages as a viewer shows them. Import it only in a decoder's child process."""

import io
import logging
import math
import re
import struct

import pypdfium2 as pdfium
from PIL.Image import Image

from eyrie.models.errors import ImageError

MAX_PROGRESSIVE_PIXELS = 100_000_000  # at up to 8 bytes each, within the process's memory limit

_MAX_PNG_BYTES = 3 << 19  # text and drawings take far less, and a scan or a photo several times it
# PDFium has its own fonts for Latin and Greek. These are the scripts that need the machine's.
_OTHER_LETTERS = re.compile(r"(?=\w)[\u0400-\u1cff\u3040-\ud7a3]")
# A progressive JPEG's frame header, with its height and width. It is too long to occur by chance.
_PROGRESSIVE_JPEG = re.compile(
    rb"\xff\xc2\0[\x0b\x11\x14]\x08(....)[\x01\x03\x04][\0\x01CR][\x11\x12\x21\x22]", re.DOTALL
)
_LOAD_FAULTS = {
    pdfium.raw.FPDF_ERR_PASSWORD: "it is a PDF that needs a password; save a copy without one",
    pdfium.raw.FPDF_ERR_SECURITY: "it is a PDF under rights management; save a copy without it",
    pdfium.raw.FPDF_ERR_SUCCESS: "it is a PDF with no pages",
}

# Its warning about a form that also has an XFA version is for programmers.
logging.getLogger("pypdfium2").setLevel(logging.ERROR)


class PdfReader:
    def __init__(self, data: bytes) -> None:
        if _is_cut_short(data):
            raise ImageError("it is a damaged PDF, whose end is missing")
        _check_jpegs(data)
        try:
            self._document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            raise ImageError(_LOAD_FAULTS.get(error.err_code, "it is a damaged PDF")) from None
        if self._document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
            raise ImageError("it is an XFA form, whose pages are a placeholder; print it to a PDF")
        self._document.init_forms()  # or the values of filled fields would not be drawn

    def count_pages(self) -> int:
        return len(self._document)

    def find_aspect_ratio(self, index: int) -> float:
        """The longer side of the page's crop box over the shorter."""
        try:
            shorter, longer = sorted(self._document.get_page_size(index))
            return float(longer / shorter)
        except (pdfium.PdfiumError, ZeroDivisionError):
            raise ImageError("it is a damaged PDF") from None

    def render(self, index: int, longer_side: int) -> bytes:
        """The page as an image file."""
        page = self._document[index]
        is_blank = not pdfium.raw.FPDFPage_CountObjects(page)
        if is_blank and not pdfium.raw.FPDF_DocumentHasValidCrossReferenceTable(self._document):
            raise ImageError("it is a damaged PDF, and the page's content is missing")
        _check_images(page)
        _check_fonts(page)
        scale = (longer_side - 0.01) / max(page.get_size())  # the sides are rounded up
        file = _encode(page.render(scale).to_pil())
        page.close()
        return file


def _is_cut_short(data: bytes) -> bool:
    """PDFium would repair such a file, and show blank pages for what is missing."""
    last_object = max(map(data.rfind, (b" 0 obj", b"endobj")))
    return last_object > max(map(data.rfind, (b"trailer", b"startxref", b"%%EOF")))


def _check_jpegs(data: bytes) -> None:
    """A progressive JPEG is decoded whole. If the memory runs out, PDFium silently draws black."""
    for header in _PROGRESSIVE_JPEG.finditer(data):
        height, width = struct.unpack(">HH", header[1])
        if width * height > MAX_PROGRESSIVE_PIXELS:
            raise ImageError(
                f"it holds a progressive JPEG of {width}x{height} pixels, and the limit is "
                f"{MAX_PROGRESSIVE_PIXELS:,}; export it at a lower resolution"
            )


def _check_images(page: pdfium.PdfPage) -> None:
    """Finds the JPEGs that encryption or a second filter hides in the file's bytes.

    PDFium does not list the images of a page's patterns, masks or annotations.
    """
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        is_jpeg = {"DCTDecode", "DCT"}.intersection(image.get_filters())
        if is_jpeg and math.prod(image.get_px_size()) > MAX_PROGRESSIVE_PIXELS:
            _check_jpegs(image.get_data(decode_simple=True))


def _check_fonts(page: pdfium.PdfPage) -> None:
    """PDFium leaves out the letters for which it finds no font, and reports nothing."""
    text = page.get_textpage()
    checked: set[str] = set()
    for letter in _OTHER_LETTERS.finditer(text.get_text_range(errors="replace")):
        if letter[0] in checked:
            continue
        checked.add(letter[0])
        index = pdfium.raw.FPDFText_GetCharIndexFromTextIndex(text, letter.start())
        if (run := text.get_textobj(index)) and not _can_draw(run, letter[0]):
            raise ImageError(
                f"the PDF does not embed its font {run.get_font().get_base_name()[:64]!r}, and the "
                f"server has nothing to draw {letter[0]!r} with; export it with its fonts embedded"
            )


def _can_draw(run: pdfium.PdfTextObj, letter: str) -> bool:
    font, mode = run.get_font(), pdfium.raw.FPDFTextObj_GetTextRenderMode(run)
    if font.is_embedded or mode == pdfium.raw.FPDF_TEXTRENDERMODE_INVISIBLE:
        return True
    return bool(pdfium.raw.FPDFFont_GetGlyphPath(font, ord(letter), 1))


def _encode(image: Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    if file.tell() > _MAX_PNG_BYTES:
        image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling="4:4:4")
    return file.getvalue()
