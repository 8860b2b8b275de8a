"""Pictures as they travel in a request body."""

import base64
import binascii

from eyrie.cluster.errors import RequestError

_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def to_data_url(data: bytes) -> str:
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def from_data_url(url: str) -> bytes:
    """The media type is not consulted: the bytes say what they are."""
    header, comma, payload = url.partition(",")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise RequestError(
            "image_url.url must be a data URL such as data:image/jpeg;base64,...; "
            "links and paths are not fetched"
        )
    try:
        digits = payload.encode("ascii").translate(_TO_STANDARD_ALPHABET, delete=b"= \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, UnicodeEncodeError):
        raise RequestError("image_url.url does not hold valid base64") from None
