"""Image URLs: tells their kinds apart, and encodes and decodes data URLs."""

import base64
import binascii
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from eyrie.cluster.errors import RequestError

_HTTP_URL = re.compile(r"\s{0,256}https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s{0,256}data:([^,]{0,4096}),", re.IGNORECASE)
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_CHUNK_LENGTH = 1 << 16  # unquoting takes about 80 bytes of memory for each character


def is_http_url(url: str) -> bool:
    return _HTTP_URL.match(url) is not None


def is_url(text: str) -> bool:
    """Whether the server can take this as an image's URL. Anything else is a path or base64."""
    return is_http_url(text) or text[:5].lower() == "data:"


def to_data_url(data: bytes) -> str:
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def from_data_url(url: str) -> bytes:
    """The media type is ignored, since the bytes themselves show the format."""
    if not (header := _DATA_URL.match(url)):
        raise RequestError(
            "its URL must be an http(s) URL, or a data URL such as "
            "data:image/jpeg;base64,...; the server's own files are not read"
        )
    is_base64 = "base64" in (part.strip() for part in header[1].lower().split(";"))
    try:
        data = b"".join(_unquote_in_chunks(url, header.end()))
        if not is_base64:
            return data
        digits = data.translate(_TO_STANDARD_ALPHABET, delete=b"= \t\r\n\f")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, UnicodeEncodeError):
        raise RequestError("its URL does not hold valid base64, or is cut short") from None


def _unquote_in_chunks(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _CHUNK_LENGTH
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(url[start:end])
        start = end
