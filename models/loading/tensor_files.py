"""A checkpoint's tensors by name. Only those that are looked up are read, or even downloaded."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from safetensors.torch import _getdtype
from torch import Tensor

from eyrie.models.errors import CheckpointError, first_line
from eyrie.models.loading.downloads import download
from eyrie.models.loading.hub import Header, HubFile

# Regular expressions and their replacements, applied in turn.
Renames = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
_LFS_POINTER = b"version https://git-lfs"  # what `git clone` leaves without Git LFS


class _Entry(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    hub_files: Sequence[HubFile] = ()  # what a node must have from the hub in order to read it

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


# One file's tensors. If only an index tells of them, the error says why the file is not to be had.
Listing = Mapping[str, _Entry | CheckpointError]


class Reads(NamedTuple):
    tensors: dict[str, Tensor]
    hub_files: set[HubFile]


_dry_run: ContextVar[Reads | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_run() -> Iterator[Reads]:
    """In this context, every checkpoint gives tensors on the meta device, and notes which.

    So any code that loads weights can be asked what it reads, whichever checkpoints it opens.
    """
    token = _dry_run.set(reads := Reads({}, set()))
    try:
        yield reads
    finally:
        _dry_run.reset(token)


class TensorFiles(Mapping[str, Tensor]):
    def __init__(self, listings: Iterable[Listing], renames: Renames = ()) -> None:
        self._entries: dict[str, _Entry | CheckpointError] = {}
        for listing in listings:
            for name, entry in listing.items():
                for pattern, replacement in renames:
                    name = re.sub(pattern, replacement, name)
                self._entries[name] = entry

    def tie(self, first: str, second: str) -> None:
        """Let either name stand for the other, if only one is stored.

        transformers does the same.
        """
        if entry := self._entries.get(first) or self._entries.get(second):
            self._entries = {first: entry, second: entry} | self._entries

    def add_one(self, pattern: str) -> None:
        """Add one, in float32, to each tensor whose name matches, whenever it is read."""

        def shifted(entry: _Entry) -> _Entry:
            return entry._replace(dtype=torch.float32, read=lambda: entry.read().float() + 1)

        for name in filter(re.compile(pattern).fullmatch, self):
            if isinstance(entry := self._entries[name], _Entry):
                self._entries[name] = shifted(entry)

    def renamed(self, renames: Renames) -> "TensorFiles":
        return TensorFiles([self._entries], renames)

    def meta_tensors(self) -> dict[str, Tensor]:
        """Tensors with shapes and types but no data.

        Building a model from them checks that it fits.
        """
        return {name: e.meta() for name, e in self._entries.items() if isinstance(e, _Entry)}

    def is_within(self, name: str, hub_files: Set[HubFile]) -> bool:
        """Whether a node can read this tensor with no download but of these files."""
        entry = self._entries[name]
        return isinstance(entry, _Entry) and hub_files >= set(entry.hub_files)

    def peek(self, name: str) -> Tensor:
        """The tensor if this node has it already, and otherwise only its shape and type."""
        entry = self._entry(name)
        return self[name] if all(file.path.exists() for file in entry.hub_files) else entry.meta()

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entry(name)
        if (reads := _dry_run.get()) is None:
            return entry.read()
        reads.hub_files.update(entry.hub_files)
        reads.tensors[name] = entry.meta()
        return reads.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _entry(self, name: str) -> _Entry:
        if isinstance(entry := self._entries[name], CheckpointError):
            raise entry
        return entry


def list_file(path: Path, hub_files: Sequence[HubFile] = ()) -> dict[str, _Entry]:
    """The tensors of a file on this node. Another node would download `hub_files` for it."""
    with _reporting_damage(path):
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError("it is only a Git LFS pointer; run `git lfs pull` in its folder")
        entries = _list_safetensors(path) if path.suffix != ".bin" else _list_pickle(path)
    return {name: entry._replace(hub_files=hub_files) for name, entry in entries.items()}


def list_header(hub_file: HubFile, header: Header) -> dict[str, _Entry]:
    """The tensors of a file that this node lacks. Reading one of them downloads it."""

    @cache
    def downloaded() -> dict[str, _Entry]:
        download([hub_file])
        return list_file(hub_file.path)

    def read(name: str) -> Tensor:
        return downloaded()[name].read()

    with _reporting_damage(hub_file):
        return {
            name: _Entry(shape, _getdtype(dtype), partial(read, name), (hub_file,))
            for name, (dtype, shape) in sorted(header.items())
        }


@contextmanager
def _reporting_damage(file: Path | HubFile) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can make a reader raise almost anything
        raise CheckpointError(f"{file} is damaged: {first_line(error)}") from None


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
