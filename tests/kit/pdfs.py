"""PDFs written object by object, so that a test decides exactly what is in them."""

import hashlib
import zlib
from typing import NamedTuple

BLACK_CORNER = "0 0 30 30 re f"  # at the bottom left of an upright page
HELVETICA = "/Subtype/Type1/BaseFont/Helvetica"
# The PDF standard fills a password up to 32 bytes with these.
_PASSWORD_PADDING = bytes.fromhex(
    "28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a"
)


class Page(NamedTuple):
    content: str = ""
    box: str = "0 0 300 200"
    entries: str = ""
    font: str = HELVETICA
    resources: str = ""


def text_page(text, font=HELVETICA):
    return Page(f"BT /F 40 Tf 20 90 Td ({text}) Tj ET", font=font)


def stream(content, entries=""):
    packed = zlib.compress(content.encode("latin1")).decode("latin1")
    return f"<<{entries}/Filter/FlateDecode/Length {len(packed)}>>\nstream\n{packed}\nendstream"


def pdf_of(*pages, extra=(), catalog="", trailer=""):
    """The `extra` objects have the numbers from 3 on."""
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        *extra,
    ]
    for page in pages:
        objects += (
            f"<</Type/Page/Parent 2 0 R/MediaBox[{page.box}]/Contents {len(objects) + 2} 0 R"
            f"/Resources<</Font<</F<</Type/Font{page.font}>>>>{page.resources}>>{page.entries}>>",
            stream(page.content),
        )
    file, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    table += f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\n"
    return f"{file}{table}startxref\n{len(file)}\n%%EOF\n".encode("latin1")


def locked_pdf():
    """Its key is not that of the empty password."""
    owner, user = (hashlib.sha256(name).hexdigest() for name in (b"owner", b"user"))
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{owner}>/U<{user}>>>"
    return pdf_of(Page(), extra=[lock], trailer="/Encrypt 3 0 R/ID[<00><00>]")


def scan_pdf(data, size, filters, *, encrypted=False):
    """One RGB picture fills the page. If it is encrypted, the empty password opens it."""
    key = hashlib.md5(_PASSWORD_PADDING + bytes(32) + b"\xfc\xff\xff\xff\0").digest()[:5]

    def stored(number, content, entries=""):
        if encrypted:
            content = _rc4(hashlib.md5(key + number.to_bytes(5, "little")).digest()[:10], content)
        return f"<<{entries}/Length {len(content)}>>\nstream\n{content.decode('latin1')}\nendstream"

    picture = "/Subtype/Image/Width {}/Height {}/ColorSpace/DeviceRGB".format(*size)
    user = _rc4(key, _PASSWORD_PADDING).hex()
    extra = [
        stored(3, data, f"{picture}/BitsPerComponent 8/Filter[{filters}]"),
        stored(4, b"300 0 0 200 0 0 cm /X Do"),
        f"<</Filter/Standard/V 1/R 2/P -4/O<{bytes(32).hex()}>/U<{user}>>>",
    ]
    page = Page(entries="/Contents 4 0 R", resources="/XObject<</X 3 0 R>>")
    return pdf_of(page, extra=extra, trailer="/Encrypt 5 0 R/ID[<00><00>]" if encrypted else "")


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for count, byte in enumerate(data, 1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def endless_pdf():
    """A few kilobytes whose second page is drawn a hundred million times."""
    form = "/Subtype/Form/BBox[0 0 300 200]"
    layers = [
        stream("/X Do " * 100, f"{form}/Resources<</XObject<</X {n} 0 R>>>>") for n in range(4, 8)
    ]
    page = Page("/X Do", resources="/XObject<</X 3 0 R>>")
    return pdf_of(Page(), page, extra=[*layers, stream(BLACK_CORNER, form)])
