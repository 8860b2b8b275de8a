"""The records of a data file, which is JSON Lines or one JSON array."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from eyrie.cluster.errors import StartupError

_BOM = "\ufeff"


class Record(NamedTuple):
    origin: str  # where the file has it, for error messages
    load: Callable[[], object]  # raises ValueError if it is not JSON


def find_records(path: Path) -> Iterator[Record]:
    """An array is held in memory. A line is read from the file each time that it is loaded."""
    try:
        if (items := _read_array(path)) is None:
            yield from _find_lines(path)
            return
    except UnicodeError as error:
        raise StartupError(f"--data {path} is not valid text: {error}") from None
    for index in range(len(items)):
        yield Record(f"item {index + 1} of {str(path)!r}", partial(items.__getitem__, index))


def _read_array(path: Path) -> list[object] | None:
    """Returns None if the file is JSON Lines."""
    with _open_text(path) as file:
        if not file.read(4096).lstrip().startswith("["):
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
        return json.loads(line.encode(errors="surrogateescape"))
    except ValueError as error:
        raise ValueError(f"it is not JSON in UTF-8: {error}") from None


def _open_text(path: Path) -> TextIO:
    """Bytes that are not valid UTF-8 spoil only their own line."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape", newline="\n")
