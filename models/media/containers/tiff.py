"""TIFF: a chain of directories, each a page, a thumbnail or a mask, and known by its offset."""

import io
from collections.abc import Iterator
from struct import Struct

from PIL.ExifTags import Base as Tag
from PIL.Image import Image
from PIL.TiffImagePlugin import TiffImageFile

_MAX_ENTRIES = 1 << 18  # in the whole file, where a page has about 20
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_REDUCED = 2  # a value of the older SubfileType
_SHORT, _LONG8 = 3, 16  # types of value
_PIXEL_TAGS = {
    *(Tag.ImageWidth, Tag.ImageLength, Tag.Orientation, Tag.PlanarConfiguration, Tag.FillOrder),
    *(Tag.BitsPerSample, Tag.SamplesPerPixel, Tag.ExtraSamples, Tag.SampleFormat),
    *(Tag.StripOffsets, Tag.RowsPerStrip, Tag.StripByteCounts),
    *(Tag.TileWidth, Tag.TileLength, Tag.TileOffsets, Tag.TileByteCounts),
    *(Tag.Compression, Tag.Predictor, Tag.T4Options, Tag.T6Options, Tag.JPEGTables),
    *range(Tag.JPEGProc, Tag.JpegACTables + 1),
    *range(Tag.YCbCrCoefficients, Tag.ReferenceBlackWhite + 1),
    *(Tag.PhotometricInterpretation, Tag.ColorMap, Tag.InkSet, Tag.InterColorProfile),
}

_Entry = tuple[int, int, int, bytes]  # a tag, a type, a count, and the values or their offset


def find_pages(data: bytes) -> list[int]:
    """The offsets of the pages. If every directory is marked as a thumbnail, the first is used."""
    tiff = _Tiff(data)
    return [at for at, entries in tiff.directories() if tiff.is_page(entries)] or [tiff.first]


def extract_page(data: bytes, page: int) -> bytes:
    """The file with this page's directory as its only one, and no metadata in that."""
    tiff = _Tiff(data)
    kept = [tiff.entry.pack(*entry) for entry in tiff.entries(page) if entry[0] in _PIXEL_TAGS]
    file = io.BytesIO(data)
    file.seek(tiff.offset.size)
    file.write(tiff.offset.pack(page))
    file.seek(page)
    file.write(tiff.count.pack(len(kept)) + b"".join(kept) + tiff.offset.pack(0))
    return file.getvalue()


def open_tiff(data: bytes) -> Image:
    return TiffImageFile(io.BytesIO(data))


class _Tiff:
    def __init__(self, data: bytes) -> None:
        self._data, self._order = data, "<" if data.startswith(b"II") else ">"
        is_big_tiff = b"+" in data[2:4]
        layouts = ("Q", "HHQ8s", "Q") if is_big_tiff else ("H", "HHI4s", "I")
        self.count, self.entry, self.offset = (Struct(self._order + each) for each in layouts)
        self.first: int = self.offset.unpack_from(data, self.offset.size)[0]

    def directories(self) -> Iterator[tuple[int, list[_Entry]]]:
        at, seen, num_entries = self.first, set(), 0
        while at and at not in seen:
            seen.add(at)
            entries = self.entries(at)
            if (num_entries := num_entries + 1 + len(entries)) > _MAX_ENTRIES:
                raise ValueError(f"its directories have more than {_MAX_ENTRIES:,} entries")
            yield at, entries
            end = at + self.count.size + len(entries) * self.entry.size
            link = self._data[end : end + self.offset.size]  # the last one may have been cut off
            (at,) = self.offset.unpack(link.ljust(self.offset.size, b"\0"))

    def entries(self, at: int) -> list[_Entry]:
        start = at + self.count.size
        if start <= len(self._data):
            (count,) = self.count.unpack_from(self._data, at)
            end = start + count * self.entry.size
            if count <= _MAX_ENTRIES and end <= len(self._data):
                return list(self.entry.iter_unpack(self._data[start:end]))
        raise ValueError("it ends before the directory of one of its pages")

    def is_page(self, entries: list[_Entry]) -> bool:
        """An EXIF thumbnail is not marked as one, but it has no width tag."""
        tags = {tag: (kind, value) for tag, kind, _, value in entries}

        def number(tag: int) -> int:
            kind, value = tags.get(tag, (_SHORT, bytes(2)))
            size = {_SHORT: 2, _LONG8: 8}.get(kind, 4)
            return int.from_bytes(value[:size], "little" if self._order == "<" else "big")

        return (
            Tag.ImageWidth in tags
            and not number(Tag.NewSubfileType) & _REDUCED_OR_MASK
            and number(Tag.SubfileType) != _REDUCED
        )
