"""A program that opens one file with a reader class, and runs its methods for `decoders.py`."""

import sys
from collections.abc import Callable
from pkgutil import resolve_name

from msgspec import msgpack

from eyrie.deploy.child_process.child import serve
from eyrie.models.errors import ImageError, first_line


class _Session:
    """The first request is the file, and each later one a method's name and arguments."""

    def __init__(self, open_reader: Callable[[bytes], object]) -> None:
        self._open_reader = open_reader
        self._reader: object = None

    def answer(self, request: bytes) -> bytes:
        try:
            return msgpack.encode([None, self._run(request)])
        except ImageError as error:
            fault = str(error)
        except MemoryError:
            fault = f"decoding it needs more than {int(sys.argv[1]) >> 20:,} MiB of memory"
        except Exception as error:  # a damaged file can make a decoder raise almost anything
            fault = f"it is damaged: {first_line(error)[:200]}"
        return msgpack.encode([fault.encode(errors="replace").decode(), None])

    def _run(self, request: bytes) -> object:
        if self._reader is None:
            self._reader = self._open_reader(request)
            return None
        method, arguments = msgpack.decode(request)
        return getattr(self._reader, method)(*arguments)


if __name__ == "__main__":
    serve(_Session(resolve_name(sys.argv[2])).answer)
