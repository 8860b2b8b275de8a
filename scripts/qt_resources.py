"""Read Qt's binary resource files (.rcc), in which GCompris keeps its photographs."""

import struct
from collections.abc import Iterator
from pathlib import Path

NODE_BYTES = 22  # in versions 2 and 3 of the format
DIRECTORY = 2  # a node's flag; the others mark compression, which Qt skips for photographs


def stored_files(archive: Path) -> Iterator[tuple[Path, bytes]]:
    """The path and the content of each file that is stored uncompressed."""
    raw = archive.read_bytes()
    tree, contents, names = struct.unpack_from(">3I", raw, 8)

    def walk(node: int, parent: Path) -> Iterator[tuple[Path, bytes]]:
        name, flags, count, start = struct.unpack_from(">IHII", raw, tree + node * NODE_BYTES)
        (length,) = struct.unpack_from(">H", raw, names + name)
        path = (
            parent / raw[names + name + 6 :][: 2 * length].decode("utf-16-be") if node else parent
        )
        if flags == DIRECTORY:
            for child in range(start, start + count):
                yield from walk(child, path)
        elif not flags:
            (size,) = struct.unpack_from(">I", raw, contents + start)
            yield path, raw[contents + start + 4 : contents + start + 4 + size]

    return walk(0, Path())
