"""HEIF, the container of HEIC and AVIF: boxes that describe items. A page is known by its item id.

Orientation is a property of an item here, so the EXIF and XMP items are never needed.
"""

import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from PIL.AvifImagePlugin import AvifImageFile
from PIL.Image import Image
from pillow_heif import HeifImageFile

_MAX_BOXES = 1 << 16  # in one box
_IMAGE_ITEMS = (b"hvc1", b"av01", b"grid", b"iden", b"iovl")
_METADATA_ITEMS = (b"Exif", b"mime")
_VIEWS_OF_ONE_IMAGE = (b"altr", b"ster", b"pymd")  # alternatives, a stereo pair, a pyramid


def find_pages(data: bytes) -> list[int]:
    """Thumbnails, tiles, depth and gain maps, and other views of one image are not pages."""
    meta = _Meta(data)
    primary, others = meta.primary_id(), meta.dependent_ids()
    ids = [
        item.id
        for item in meta.items()
        if item.id == primary
        or (item.kind in _IMAGE_ITEMS and not item.is_hidden and item.id not in others)
    ]
    return ids if primary in ids else [primary]  # an image sequence need have no items


def extract_page(data: bytes, page: int) -> bytes:
    """A copy of the file with this item as its primary one, and with its metadata disabled."""
    meta, file = _Meta(data), io.BytesIO(data)
    for box in meta.find(b"pitm"):
        file.seek(box.start + 4)
        file.write(page.to_bytes(meta.id_size(box)))
    for item in meta.items():
        if item.kind in _METADATA_ITEMS:
            file.seek(item.kind_at)
            file.write(b"skip")
    return file.getvalue()


def open_heic(data: bytes) -> Image:
    return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]


def open_avif(data: bytes) -> Image:
    """Pillow does not report a colour space that is given by code points."""
    image, meta = AvifImageFile(io.BytesIO(data)), _Meta(data)
    for box in meta.properties_of(meta.primary_id()):
        if box.kind == b"colr" and data.startswith(b"nclx", box.start):
            image.info["nclx_profile"] = {
                "color_primaries": meta.number(box.start + 4, 2),
                "transfer_characteristics": meta.number(box.start + 6, 2),
            }
    return image


class _Box(NamedTuple):
    kind: bytes
    start: int  # where the content starts; in most boxes, with 1 byte of version and 3 of flags
    end: int


class _Item(NamedTuple):
    id: int
    kind: bytes
    kind_at: int
    is_hidden: bool


class _Meta:
    """The `meta` box, as ISO/IEC 14496-12 and 23008-12 lay it out."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        meta = next((box for box in self._boxes(0, len(data)) if box.kind == b"meta"), None)
        self._children = {b.kind: b for b in self._boxes(meta.start + 4, meta.end)} if meta else {}

    def find(self, kind: bytes) -> list[_Box]:
        return [self._children[kind]] if kind in self._children else []

    def number(self, at: int, size: int) -> int:
        return int.from_bytes(self._data[at : at + size])

    def id_size(self, box: _Box) -> int:
        return 4 if self.number(box.start, 1) else 2

    def primary_id(self) -> int:
        return next((self.number(b.start + 4, self.id_size(b)) for b in self.find(b"pitm")), 0)

    def items(self) -> Iterator[_Item]:
        for table in self.find(b"iinf"):
            for entry in self._boxes(table.start + 4 + self.id_size(table), table.end):
                id_size = 4 if self.number(entry.start, 1) > 2 else 2
                at, flags = entry.start + 4 + id_size + 2, self.number(entry.start + 1, 3)
                item_id = self.number(entry.start + 4, id_size)
                yield _Item(item_id, self._data[at : at + 4], at, bool(flags & 1))

    def dependent_ids(self) -> set[int]:
        """The ids of items that are a part, a companion or another view of some other item."""
        ids, primary = set[int](), self.primary_id()
        for table in self.find(b"iref"):
            size = self.id_size(table)
            for reference in self._boxes(table.start + 4, table.end):
                source = self.number(reference.start, size)
                if reference.kind in (b"thmb", b"auxl"):
                    ids.add(source)
                elif reference.kind == b"dimg":
                    inputs = self._numbers(reference.start + size + 2, reference.end, size)
                    ids.update([source] if primary in inputs else [], inputs)
        for table in self.find(b"grpl"):
            for group in self._boxes(table.start, table.end):
                if group.kind in _VIEWS_OF_ONE_IMAGE:
                    count, start = self.number(group.start + 8, 4), group.start + 12
                    views = self._numbers(start, min(start + 4 * count, group.end), 4)
                    # A phone's spatial photo is a primary image and, apart from it, a pair.
                    ids.update(views if primary in views or group.kind == b"ster" else views[1:])
        return ids

    def properties_of(self, item_id: int) -> list[_Box]:
        tables = {b.kind: b for box in self.find(b"iprp") for b in self._boxes(box.start, box.end)}
        if not ((store := tables.get(b"ipco")) and (links := tables.get(b"ipma"))):
            return []
        properties = dict(enumerate(self._boxes(store.start, store.end), 1))
        id_size, at = self.id_size(links), links.start + 8
        size, mask = (2, 0x7FFF) if self.number(links.start + 1, 3) & 1 else (1, 0x7F)
        while at < links.end:
            start = at + id_size + 1
            owner, at = self.number(at, id_size), start + size * self.number(at + id_size, 1)
            if owner == item_id:
                indices = (link & mask for link in self._numbers(start, at, size))
                return [properties[index] for index in indices if index in properties]
        return []

    def _numbers(self, start: int, end: int, size: int) -> list[int]:
        return [self.number(at, size) for at in islice(range(start, end, size), _MAX_BOXES)]

    def _boxes(self, start: int, end: int) -> Iterator[_Box]:
        for _ in range(_MAX_BOXES):
            size, kind, header = self.number(start, 4), self._data[start + 4 : start + 8], 8
            if size == 1:
                size, header = self.number(start + 8, 8), 16
            size = size or end - start
            if size < header or start + header > end:
                return
            yield _Box(kind, start + header, min(start + size, end))
            start += size
