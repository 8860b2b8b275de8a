"""Strings that are written between delimiters, and without escapes."""

import json
from collections.abc import Iterable

from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write


def split_literals(literals: Iterable[str]) -> tuple[list[str], list[str]]:
    """Of some scalars in JSON, the texts of the strings, and the others as they are."""
    unique = dict.fromkeys(literals)
    texts = [json.loads(each) for each in unique if each.startswith('"')]
    return texts, [each for each in unique if not each.startswith('"')]


def check_lacks(delimiter: str, text: str) -> None:
    """`text` is a name or a value that a schema gives."""
    if delimiter in text:
        raise RequestError(
            f"this model cannot write {text[:64]!r} in a call, where {delimiter!r} would end it; "
            "change it in the tool's parameters",
            param="tools",
        )


def write_piece(delimiter: str) -> str:
    """A terminal for text that lacks the delimiter's initial, and does not begin with its rest.

    `~` would be shorter. But then, to find that a string with a `maxLength` cannot go on after the
    delimiter, llguidance tries every length, and runs out of fuel.
    """
    initial, *rest = (rf"\x{{{ord(each):x}}}" for each in delimiter)
    piece = f"([^{initial}{rest[-1]}][^{initial}]*)?"
    for each in reversed(rest[:-1]):
        piece = f"([^{initial}{each}][^{initial}]*|{each}{piece})?"
    return f"/{piece}/"


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_string(cursor: Cursor, delimiter: str, write: Write) -> Parsing[bool]:
    """Write the text before the delimiter as JSON. Returns False if it was cut off."""
    write('"')
    is_whole = yield from cursor.copy_delimited(delimiter, lambda text: write(escape(text)))
    write('"' if is_whole else "")
    return is_whole
