"""A checkpoint's tensors by name. Only those that are looked up are read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from safetensors.torch import _getdtype
from torch import Tensor

from eyrie.models.errors import CheckpointError, first_line

# Regular expressions and their replacements, applied in turn.
Renames = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]


class _Entry(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], Tensor]


class TensorFiles(Mapping[str, Tensor]):
    def __init__(self, paths: Sequence[Path], renames: Renames = ()) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                entries = _list_safetensors(path) if path.suffix != ".bin" else _list_pickle(path)
            except Exception as error:  # a damaged file can make a reader raise almost anything
                reason = first_line(error)
                raise CheckpointError(f"{path} is damaged or missing: {reason}") from None
            for name, entry in entries.items():
                for pattern, replacement in renames:
                    name = re.sub(pattern, replacement, name)
                self._entries[name] = entry

    def tie(self, first: str, second: str) -> None:
        """Let either name stand for the other, if only one is stored.

        transformers does the same.
        """
        if entry := self._entries.get(first) or self._entries.get(second):
            self._entries = {first: entry, second: entry} | self._entries

    def meta_tensors(self) -> dict[str, Tensor]:
        """Tensors with shapes and types but no data.

        Building a model from them checks that it fits.
        """
        return {
            name: torch.empty(e.shape, dtype=e.dtype, device="meta")
            for name, e in self._entries.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _list_safetensors(path: Path) -> dict[str, _Entry]:
    """The library only validates the file.

    It parses the header each time that it opens one, which for a quantised model's 70,000 tensors
    would take most of an hour. And a file that stayed open would keep all that was read in memory.
    """
    with safe_open(path, "pt"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)

    def entry(dtype: torch.dtype, shape: list[int], start: int, stop: int) -> _Entry:
        def read() -> Tensor:
            mapped = torch.from_file(str(path), False, data_start + stop, dtype=torch.uint8)
            raw, is_aligned = (
                mapped[data_start + start :],
                (data_start + start) % dtype.itemsize == 0,
            )
            return (raw if is_aligned else raw.clone()).view(dtype).view(shape)

        return _Entry(shape, dtype, read)

    return {
        name: entry(_getdtype(each["dtype"]), each["shape"], *each["data_offsets"])
        for name, each in sorted(header.items())
    }


def _list_pickle(path: Path) -> dict[str, _Entry]:
    """`weights_only` keeps the file from running code.

    It is mapped, so only used parts are read.
    """
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    return {
        name: _Entry(tensor.shape, tensor.dtype, tensor.detach) for name, tensor in tensors.items()
    }
