"""Tells a PDF or a clip from an image, without a decoder."""

import re

PDF_SUFFIX = ".pdf"
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".webm", ".mkv"}

# Viewers allow some text before the header, as a download may leave. An image has a zero earlier.
# A text that only mentions the header has no comment or object after it.
_PDF = re.compile(rb"%PDF-\d|[^\0]{1,1024}%PDF-\d\.\d\s+(%|\d+ \d+ obj)")
# MP4 and MOV share their container with AVIF, HEIC and M4A. Then Matroska and WebM, and AVI.
_VIDEO = re.compile(
    rb"....ftyp(?!avi[fs]|he[iv][cxms]|m[is]f1|M4A)|\0...(moov|mdat|wide|free|skip)"
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI ",
    re.DOTALL,
)


def is_pdf(data: bytes) -> bool:
    return _PDF.match(data) is not None


def is_video(data: bytes) -> bool:
    """An animated GIF is not one, unless its part says so."""
    return _VIDEO.match(data) is not None
