"""The messages between a child process and its parent."""

import struct
from typing import IO, NamedTuple

_HEADER = struct.Struct("<Qd")


class PipeMessage(NamedTuple):
    body: bytes
    cpu_seconds: float  # the limit in a request, and what was spent in a reply


def write_message(pipe: IO[bytes], message: PipeMessage) -> None:
    pipe.write(_HEADER.pack(len(message.body), message.cpu_seconds))
    pipe.write(message.body)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> PipeMessage | None:
    """Returns None if the other process has ended."""
    if len(header := pipe.read(_HEADER.size)) < _HEADER.size:
        return None
    length, cpu_seconds = _HEADER.unpack(header)
    return PipeMessage(body, cpu_seconds) if len(body := pipe.read(length)) == length else None
