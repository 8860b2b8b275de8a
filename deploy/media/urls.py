"""Pictures as they travel in a request body."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from eyrie.cluster.errors import RequestError

_HTTP_URL = re.compile(r"\s{0,256}https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s{0,256}data:([^,]{0,4096}),", re.IGNORECASE)
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_PIECE_LENGTH = 1 << 16  # other threads get their turn between pieces


def is_http_url(url: str) -> bool:
    return _HTTP_URL.match(url) is not None


def is_url(text: str) -> bool:
    """Whether the server can take this as an image's URL. Anything else is a path or base64."""
    return is_http_url(text) or text[:5].lower() == "data:"


def to_data_url(data: bytes) -> str:
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def from_data_url(url: str) -> bytes:
    """The media type is not consulted: the bytes say what they are."""
    if not (header := _DATA_URL.match(url)):
        raise RequestError(
            "image_url.url must be an http(s) link, or a data URL such as "
            "data:image/jpeg;base64,...; the server's own files are not read"
        )
    is_base64 = "base64" in (part.strip() for part in header[1].lower().split(";"))
    pieces = _unquoted_pieces(url, header.end())
    try:
        return b"".join(_from_base64(pieces) if is_base64 else pieces)
    except (binascii.Error, UnicodeEncodeError):
        raise RequestError("image_url.url does not hold valid base64, or is cut short") from None


def _unquoted_pieces(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _PIECE_LENGTH
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(url[start:end])
        start = end


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    digits = b""
    for piece in pieces:
        digits += piece.translate(_TO_STANDARD_ALPHABET, delete=b"= \t\r\n\f")
        whole = len(digits) - len(digits) % 4
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        digits = digits[whole:]
    yield binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
