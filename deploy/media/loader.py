"""Gets the file of each image in a conversation, from its data URL or its link."""

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.image_parts import ImageFile, ImagePart, ImageUrl
from eyrie.deploy.api.protocol.messages import ChatMessage, ResultPart
from eyrie.deploy.engine.memory_budget import Reserve
from eyrie.deploy.media.fetch import FetchError, UrlFetcher, is_http_url
from eyrie.deploy.media.urls import from_data_url
from eyrie.models.errors import ImageError
from eyrie.models.media.decode import count_pages


class _Occurrence(NamedTuple):
    turn: int
    part: int
    param: str
    source: ImageUrl


class ImageLoader:
    def __init__(self, settings: Settings, takes_images: bool) -> None:
        self._settings, self._takes_images = settings, takes_images
        self._fetcher = UrlFetcher(settings.image_links)

    async def load(self, messages: Sequence[ChatMessage], reserve: Reserve) -> list[ChatMessage]:
        """A copy with an `ImageFile` for each image. `reserve` is told of each byte fetched."""
        found = list(_find_images(messages))
        if found and not self._takes_images:
            name = self._settings.api_name
            raise RequestError(f"{name} is a text model and takes no images", param=found[0].param)
        self._check_count(len(found))
        urls = [image.source.url for image in found]
        try:
            fetched = await self._fetcher.fetch(filter(is_http_url, urls), reserve)
        except FetchError as error:
            at = urls.index(error.link)
            raise refuse_image(at + 1, found[at].param, error, "invalid_image_url") from None

        copies = [turn.model_copy(update={"content": list(turn.content)}) for turn in messages]
        num_pages = 0
        for number, image in enumerate(found, 1):
            file = await asyncio.to_thread(_read_file, number, image, fetched)
            copies[image.turn].content[image.part] = file
            num_pages += file.num_pages
        self._check_count(num_pages, ", counting each page of a file")
        return copies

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


def _find_images(messages: Sequence[ChatMessage]) -> Iterator[_Occurrence]:
    for turn, message in enumerate(messages):
        as_sent, num_nested = -1, 0  # a tool's result was one part, with its own parts inside it
        for index, part in enumerate(message.content):
            if num_nested:
                num_nested -= 1
            else:
                as_sent += 1
                num_nested = part.num_parts if isinstance(part, ResultPart) else 0
            if isinstance(part, ImagePart):
                yield _Occurrence(turn, index, f"messages.{turn}.content.{as_sent}", part.image_url)


def _read_file(number: int, image: _Occurrence, fetched: dict[str, bytes]) -> ImageFile:
    url = image.source.url
    try:
        data = fetched[url] if is_http_url(url) else from_data_url(url)
        num_pages = count_pages(data)
    except RequestError as error:
        raise refuse_image(number, image.param, error, "invalid_image_url") from None
    except ImageError as error:
        raise refuse_image(number, image.param, error) from None
    return ImageFile(
        type="image_url",
        image_url=image.source.model_copy(update={"url": ""}),
        data=data,
        file_hash=hashlib.sha256(data).digest(),
        num_pages=num_pages,
        number=number,
        param=image.param,
    )
