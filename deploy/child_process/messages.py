"""The messages between a child process and its parent."""

import struct
from typing import IO, NamedTuple

_HEADER = struct.Struct("<Qd")


class Frame(NamedTuple):
    body: bytes
    cpu_seconds: float  # the limit in a request, and what was spent in a reply


def write_frame(pipe: IO[bytes], frame: Frame) -> None:
    pipe.write(_HEADER.pack(len(frame.body), frame.cpu_seconds))
    pipe.write(frame.body)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> Frame | None:
    """Returns None if the other process has ended."""
    if len(header := pipe.read(_HEADER.size)) < _HEADER.size:
        return None
    length, cpu_seconds = _HEADER.unpack(header)
    return Frame(body, cpu_seconds) if len(body := pipe.read(length)) == length else None
