"""Gets the file of each image or PDF in a conversation, from its data URL or its http(s) URL."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import ContentPart, ImageFile, ImageSource, Message
from eyrie.deploy.media.decoders import DecoderPool
from eyrie.deploy.media.fetch import FetchError, Reserve, UrlFetcher
from eyrie.deploy.media.pdfs import PdfFile, PdfRenderer
from eyrie.deploy.media.text_files import inline_text_files
from eyrie.deploy.media.urls import from_data_url, is_http_url
from eyrie.models.errors import ImageError
from eyrie.models.media.decode import count_pages
from eyrie.models.media.kinds import is_pdf
from eyrie.models.multimodal import MultimodalModel


class ImageLoader:
    def __init__(self, settings: Settings, model: MultimodalModel | None) -> None:
        self._settings, self._takes_images = settings, model is not None
        self._fetcher = UrlFetcher(settings.image_links)
        self.decoders = DecoderPool()
        if model:
            cache_bytes = settings.request_memory_bytes // 4
            self._pdfs = PdfRenderer(self.decoders, model.page_side, cache_bytes)

    async def load(
        self, messages: Sequence[Message], reserve: Reserve, cache_salt: str
    ) -> list[Message]:
        """A copy with files for each `ImageSource`. `reserve` counts fetched and rendered bytes."""
        messages = await inline_text_files(messages)
        sources = [
            part for each in messages for part in each.parts if isinstance(part, ImageSource)
        ]
        if sources and not self._takes_images:
            name = self._settings.api_name
            raise RequestError(
                f"{name} is a text model and takes no images", param=sources[0].param
            )
        self._check_count(len(sources))
        urls = [source.url for source in sources]
        try:
            fetched = await self._fetcher.fetch(filter(is_http_url, urls), reserve)
        except FetchError as error:
            at = urls.index(error.url)
            raise refuse_image(at + 1, sources[at].param, error, "invalid_image_url") from None
        files = [
            await asyncio.to_thread(_read_file, *each, fetched) for each in enumerate(sources, 1)
        ]
        num_pages = sum(file.num_pages for file in files if isinstance(file, ImageFile))
        self._check_count(num_pages, ", counting each page of a file")
        room = self._settings.limit_mm_per_prompt.image - num_pages
        loaded: list[Sequence[ContentPart]] = []
        for file in files:
            if isinstance(file, PdfFile):
                loaded.append(pages := await self._pdfs.pages_of(file, room, cache_salt, reserve))
                room -= len(pages)
            else:
                loaded.append([file])
        return _splice(messages, loaded)

    def _check_count(self, count: int, how: str = "") -> None:
        if count > (limit := self._settings.limit_mm_per_prompt.image):
            raise RequestError(
                f"the request has {count} images{how}; --limit-mm-per-prompt allows {limit}",
                param="messages",
                code="too_many_images",
            )


def refuse_image(
    number: int, param: str, cause: object, code: str = "image_parse_error"
) -> RequestError:
    return RequestError(f"image {number} cannot be used: {cause}", param=param, code=code)


def _splice(messages: Sequence[Message], loaded: list[Sequence[ContentPart]]) -> list[Message]:
    """`loaded` has the parts that replace each `ImageSource`, in order."""
    remaining = iter(loaded)

    def replaced(part: ContentPart) -> Sequence[ContentPart]:
        return next(remaining) if isinstance(part, ImageSource) else [part]

    return [replace(m, parts=[new for part in m.parts for new in replaced(part)]) for m in messages]


def _read_file(number: int, source: ImageSource, fetched: dict[str, bytes]) -> ImageFile | PdfFile:
    try:
        data = fetched[source.url] if is_http_url(source.url) else from_data_url(source.url)
    except RequestError as error:
        raise refuse_image(number, source.param, error, "invalid_image_url") from None
    bare, file_hash = replace(source, url=""), hashlib.sha256(data).digest()
    if is_pdf(data):
        return PdfFile(bare, number, data, file_hash)
    try:
        return ImageFile(bare, number, data, file_hash, count_pages(data))
    except ImageError as error:
        raise refuse_image(number, source.param, error) from None
