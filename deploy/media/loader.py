"""Gets each image, PDF and video in a conversation, from its data URL or its http(s) URL."""

import asyncio
import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import msgpack

from eyrie.cluster.errors import RequestError
from eyrie.cluster.setting_groups import MAX_FRAMES
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import ContentPart, ImageFile, ImageSource, Message, VideoFile
from eyrie.deploy.media.decoders import DecoderPool
from eyrie.deploy.media.fetch import FetchError, Reserve, UrlFetcher
from eyrie.deploy.media.pdfs import PdfFile, PdfRenderer
from eyrie.deploy.media.refusals import refuse_image, refuse_url
from eyrie.deploy.media.text_files import inline_text_files
from eyrie.deploy.media.urls import from_data_url, is_http_url
from eyrie.models.errors import ImageError
from eyrie.models.media.decode import count_pages
from eyrie.models.media.kinds import is_pdf, is_video
from eyrie.models.multimodal import MultimodalModel

_FRAME_LIST = re.compile(r"\s{0,256}data:video/jpeg;base64,", re.IGNORECASE)


class ImageLoader:
    def __init__(self, settings: Settings, models: Collection[MultimodalModel]) -> None:
        """Pages are rendered for whichever of the served vision models takes the largest."""
        self._settings, self._takes_images = settings, bool(models)
        self._fetcher = UrlFetcher(settings.image_links)
        self.decoders = DecoderPool()
        self._pdfs = PdfRenderer(
            self.decoders,
            lambda aspect_ratio: max(model.page_side(aspect_ratio) for model in models),
            settings.request_memory_bytes // 4,
        )

    async def load(
        self, messages: Sequence[Message], reserve: Reserve, cache_salt: str
    ) -> list[Message]:
        """A copy with files for each `ImageSource`. `reserve` counts fetched and rendered bytes."""
        messages = await inline_text_files(messages)
        sources = [
            part for each in messages for part in each.parts if isinstance(part, ImageSource)
        ]
        if sources and not self._takes_images:
            name, first = self._settings.api_name, sources[0]
            raise RequestError(
                f"{name} is a text model and takes no {first.kind}s", param=first.param
            )
        num_videos = sum(source.kind == "video" for source in sources)
        self._check_count("image", len(sources) - num_videos)
        self._check_count("video", num_videos)
        urls, numbers = [source.url for source in sources], _number(sources)
        try:
            fetched = await self._fetcher.fetch(filter(is_http_url, urls), reserve)
        except FetchError as error:
            at = urls.index(error.url)
            raise refuse_url(numbers[at], sources[at], error) from None
        files = [
            await asyncio.to_thread(_read_file, *each, fetched)
            for each in zip(numbers, sources, strict=True)
        ]
        videos = (at for at, file in enumerate(files) if isinstance(file, VideoFile))
        for number, at in enumerate(videos, 1):  # the bytes may show one that its part did not name
            files[at] = replace(files[at], number=number)
        num_pages = sum(file.num_pages for file in files if isinstance(file, ImageFile))
        self._check_count("image", num_pages, ", counting each page of a file")
        self._check_count("video", sum(isinstance(file, VideoFile) for file in files))
        room = self._settings.limit_mm_per_prompt.image - num_pages
        loaded: list[Sequence[ContentPart]] = []
        for file in files:
            if isinstance(file, PdfFile):
                loaded.append(pages := await self._pdfs.pages_of(file, room, cache_salt, reserve))
                room -= len(pages)
            else:
                loaded.append([file])
        return _splice(messages, loaded)

    def _check_count(self, kind: str, count: int, how: str = "") -> None:
        if count > (limit := getattr(self._settings.limit_mm_per_prompt, kind)):
            raise RequestError(
                f"the request has {count} {kind}s{how}; --limit-mm-per-prompt allows {limit}",
                param="messages",
                code=f"too_many_{kind}s",
            )


def _number(sources: Sequence[ImageSource]) -> list[int]:
    """Videos are counted apart from the rest."""
    kinds = [source.kind == "video" for source in sources]
    return [kinds[: at + 1].count(kind) for at, kind in enumerate(kinds)]


def _splice(messages: Sequence[Message], loaded: list[Sequence[ContentPart]]) -> list[Message]:
    """`loaded` has the parts that replace each `ImageSource`, in order."""
    remaining = iter(loaded)

    def replaced(part: ContentPart) -> Sequence[ContentPart]:
        return next(remaining) if isinstance(part, ImageSource) else [part]

    return [replace(m, parts=[new for part in m.parts for new in replaced(part)]) for m in messages]


def _read_file(
    number: int, source: ImageSource, fetched: dict[str, bytes]
) -> ImageFile | PdfFile | VideoFile:
    url, bare, frame_list = source.url, replace(source, url=""), _FRAME_LIST.match(source.url)
    try:
        if frame_list:
            data = _read_frame_list(url[frame_list.end() :])
        else:
            data = fetched[url] if is_http_url(url) else from_data_url(url)
    except RequestError as error:
        raise refuse_url(number, source, error) from None
    file_hash = hashlib.sha256(data).digest()
    if is_pdf(data):
        return PdfFile(bare, number, data, file_hash)
    if frame_list or source.kind == "video" or is_video(data):
        return VideoFile(bare, number, data, file_hash, is_frame_list=bool(frame_list))
    try:
        return ImageFile(bare, number, data, file_hash, count_pages(data))
    except ImageError as error:
        cause = f"{error}; a text file must be in UTF-8" if source.may_be_text else error
        raise refuse_image(number, source, cause) from None


def _read_frame_list(text: str) -> bytes:
    """vLLM's form of a sampled video: image files in base64, with commas between them."""
    if (count := text.count(",") + 1) > MAX_FRAMES:
        raise RequestError(f"it lists {count:,} frames, and the limit is {MAX_FRAMES}")
    return msgpack.encode([from_data_url(f"data:;base64,{each}") for each in text.split(",")])
