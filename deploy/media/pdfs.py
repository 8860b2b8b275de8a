"""Turns a PDF into an image of each page, and keeps the pages of recent PDFs."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eyrie.deploy.chat.conversation import ImageFile, ImageSource
from eyrie.deploy.media.decoders import Decoder, DecoderLimits, DecoderPool
from eyrie.deploy.media.fetch import Reserve
from eyrie.deploy.media.file_cache import FileCache
from eyrie.deploy.media.refusals import refuse_image
from eyrie.models.errors import ImageError
from eyrie.models.multimodal import longer_side

LIMITS = DecoderLimits(cpu_seconds=60, call_cpu_seconds=10, wall_seconds=240)
MAX_PAGE_PIXELS = 1 << 24
MAX_PAGE_SIDE = 1 << 14
_READER = "eyrie.models.media.pdf:PdfReader"


@dataclass(frozen=True)
class PdfFile:
    source: ImageSource  # without its URL
    number: int  # among the request's images and files, from 1
    data: bytes = field(repr=False)
    file_hash: bytes


class _Page(NamedTuple):
    data: bytes  # an image file
    file_hash: bytes


class _TooManyPagesError(ImageError):
    def __init__(self, num_pages: int, max_pages: int) -> None:
        super().__init__(
            f"it is a PDF of {num_pages:,} pages, each an image, but the request has room for "
            f"{max_pages:,} (--limit-mm-per-prompt); send fewer pages"
        )


class PdfRenderer:
    def __init__(
        self, decoders: DecoderPool, page_side: Callable[[float], int], cache_bytes: int
    ) -> None:
        """`page_side` is the model's: it gives a page's longer side from its aspect ratio."""
        self._decoders, self._page_side = decoders, page_side
        self._cache = FileCache[list[_Page]](cache_bytes)

    async def pages_of(
        self, pdf: PdfFile, max_pages: int, cache_salt: str, reserve: Reserve
    ) -> list[ImageFile]:
        """All the pages, or a refusal. `reserve` counts their bytes."""
        try:
            pages = await self._look_up(pdf, max_pages, cache_salt, reserve)
        except ImageError as error:
            is_too_long = isinstance(error, _TooManyPagesError)
            code = "too_many_images" if is_too_long else "image_parse_error"
            raise refuse_image(pdf.number, pdf.source, error, code) from None
        return [ImageFile(pdf.source, pdf.number, *page, num_pages=1) for page in pages]

    async def _look_up(
        self, pdf: PdfFile, max_pages: int, cache_salt: str, reserve: Reserve
    ) -> list[_Page]:
        key = pdf.file_hash, cache_salt
        async with self._cache.lock(key):
            if pages := self._cache.get(key):
                _check_count(len(pages), max_pages)
                reserve(_count_bytes(pages))
            else:
                pages = await self._render(pdf.data, max_pages, reserve)
                self._cache.put(key, pages, _count_bytes(pages))
        return pages

    async def _render(self, data: bytes, max_pages: int, reserve: Reserve) -> list[_Page]:
        pages: list[_Page] = []
        async with self._decoders.open(_READER, data, LIMITS) as decoder:
            num_pages = await decoder.call(int, "count_pages")
            _check_count(num_pages, max_pages)
            for index in range(num_pages):
                try:
                    file = await self._render_page(decoder, index)
                except ImageError as error:
                    raise ImageError(f"at page {index + 1}, {error}") from None
                reserve(len(file))
                pages.append(_Page(file, (await asyncio.to_thread(hashlib.sha256, file)).digest()))
        return pages

    async def _render_page(self, decoder: Decoder, index: int) -> bytes:
        aspect_ratio = await decoder.call(float, "find_aspect_ratio", index)
        limit = min(MAX_PAGE_SIDE, longer_side(MAX_PAGE_PIXELS, aspect_ratio))
        return await decoder.call(bytes, "render", index, min(self._page_side(aspect_ratio), limit))


def _check_count(num_pages: int, max_pages: int) -> None:
    if num_pages > max_pages:
        raise _TooManyPagesError(num_pages, max_pages)


def _count_bytes(pages: list[_Page]) -> int:
    return sum(len(page.data) for page in pages)
