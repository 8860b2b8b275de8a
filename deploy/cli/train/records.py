"""The records of a data file, which is JSON Lines or one JSON array."""

import json
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from eyrie.cluster.errors import StartupError

_BOM = "\ufeff"


class Record(NamedTuple):
    origin: str  # where to find it, for a message
    load: Callable[[], object]  # raises ValueError if it is not JSON


def find_records(path: Path) -> Iterator[Record]:
    """An array is held in memory. A line is read from the file each time that it is loaded."""
    items = _read_array(path)
    if items is None:
        yield from _find_lines(path)
        return
    for index in range(len(items)):
        yield Record(f"item {index + 1} of {str(path)!r}", partial(items.__getitem__, index))


def _read_array(path: Path) -> list[object] | None:
    """None if the file is JSON Lines."""
    with _open_text(path) as file:
        if not file.read(4096).removeprefix(_BOM).lstrip().startswith("["):
            return None
    try:
        items: list[object] = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            return None  # only its first line is an array
        raise StartupError(f"--data {path} is not a valid JSON array: {error}") from None
    return items


def _find_lines(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        end = 0
        for number, line in enumerate(iter(file.readline, ""), 1):
            offset, end = end, file.tell()
            if line.removeprefix(_BOM).strip():
                yield Record(f"line {number} of {str(path)!r}", partial(_load_line, path, offset))


def _load_line(path: Path, offset: int) -> object:
    with _open_text(path) as file:
        file.seek(offset)
        line = file.readline()
    try:
        return json.loads(line.encode(errors="surrogateescape").decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"it is not JSON in UTF-8: {error}") from None


def _open_text(path: Path) -> TextIO:
    """Bytes that are no text spoil only their own line."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE)  # as PowerShell writes
    if is_utf16:
        return path.open(encoding="utf-16", errors="backslashreplace", newline="\n")
    return path.open(encoding="utf-8", errors="surrogateescape", newline="\n")
