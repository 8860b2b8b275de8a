"""Gets the file of each image in a conversation, from its data URL or its http(s) URL."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import ImageFile, ImageSource, Message
from eyrie.deploy.media.fetch import FetchError, Reserve, UrlFetcher
from eyrie.deploy.media.urls import from_data_url, is_http_url
from eyrie.models.errors import ImageError
from eyrie.models.media.decode import count_pages


class ImageLoader:
    def __init__(self, settings: Settings, takes_images: bool) -> None:
        self._settings, self._takes_images = settings, takes_images
        self._fetcher = UrlFetcher(settings.image_links)

    async def load(self, messages: Sequence[Message], reserve: Reserve) -> list[Message]:
        """A copy with an `ImageFile` for each `ImageSource`. `reserve` counts fetched bytes."""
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
        self._check_count(sum(file.num_pages for file in files), ", counting each page of a file")
        remaining = iter(files)
        return [
            replace(
                each,
                parts=[next(remaining) if isinstance(p, ImageSource) else p for p in each.parts],
            )
            for each in messages
        ]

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


def _read_file(number: int, source: ImageSource, fetched: dict[str, bytes]) -> ImageFile:
    try:
        data = fetched[source.url] if is_http_url(source.url) else from_data_url(source.url)
        num_pages = count_pages(data)
    except RequestError as error:
        raise refuse_image(number, source.param, error, "invalid_image_url") from None
    except ImageError as error:
        raise refuse_image(number, source.param, error) from None
    return ImageFile(
        replace(source, url=""), number, data, hashlib.sha256(data).digest(), num_pages
    )
