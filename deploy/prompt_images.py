"""Puts a request's pictures into its prompt."""

import asyncio
from collections.abc import Callable, Sequence

from eyrie.cluster.errors import RequestError
from eyrie.cluster.request import PromptImage
from eyrie.cluster.settings import Settings
from eyrie.deploy.data_urls import from_data_url
from eyrie.deploy.fetching import LinkError, LinkFetcher, is_link
from eyrie.deploy.image_schema import ImageUrl
from eyrie.deploy.layouts import LayoutCache
from eyrie.models.errors import ImageError
from eyrie.models.multimodal import MultimodalModel


class ImagePlacer:
    def __init__(self, settings: Settings, model: MultimodalModel, bytes_a_number: int) -> None:
        self._layouts, self._fetcher = LayoutCache(model), LinkFetcher(settings.image_links)
        self._marker_id, self._row_bytes = model.marker_id, model.row_width * bytes_a_number

    async def place(
        self, token_ids: list[int], urls: Sequence[ImageUrl], check_length: Callable[[int], object]
    ) -> tuple[list[int], list[PromptImage]]:
        """Replace each marker token with its image's layout.

        `check_length` follows the prompt as it grows, so that the other images of a hopeless one
        are not decoded.
        """
        markers = [at for at, token in enumerate(token_ids) if token == self._marker_id]
        if len(markers) != len(urls):
            raise RequestError(
                f"the model's chat template placed {len(markers)} of the {len(urls)} images; "
                "put images in user messages"
            )
        fetched = await self._fetch_links([url.url for url in urls])
        prompt, images, done = list[int](), list[PromptImage](), 0
        for number, (marker, url) in enumerate(zip(markers, urls, strict=True), 1):
            prompt += token_ids[done:marker]
            done, is_low_detail = marker + 1, url.detail == "low"
            data = fetched[url.url] if is_link(url.url) else await _unpack(number, url.url)
            try:
                digest, layout = await self._layouts.look_up(data, is_low_detail)
            except ImageError as error:
                raise _refusal(number, error, "image_parse_error") from None
            positions = [len(prompt) + offset for offset in layout.row_offsets]
            # With a token between any two images no step needs both, even for a drafter that
            # reads one row ahead. A cache that holds one image can then serve any prompt.
            if images and images[-1].positions[-1] + 1 == positions[0]:
                raise RequestError(
                    f"the model's chat template leaves no token between images {number - 1} and "
                    f"{number}; put some text there"
                )
            num_bytes = len(positions) * self._row_bytes
            images.append(
                PromptImage(digest, data, positions, num_bytes, layout.grid, is_low_detail)
            )
            prompt += layout.token_ids
            check_length(len(prompt))
        return prompt + token_ids[done:], images

    async def _fetch_links(self, urls: list[str]) -> dict[str, bytes]:
        try:
            return await self._fetcher.fetch(filter(is_link, urls))
        except LinkError as error:
            raise _refusal(urls.index(error.link) + 1, error, "invalid_image_url") from None


async def _unpack(number: int, url: str) -> bytes:
    try:
        return await asyncio.to_thread(from_data_url, url)
    except RequestError as error:
        raise _refusal(number, error, "invalid_image_url") from None


def _refusal(number: int, cause: Exception, code: str) -> RequestError:
    return RequestError(f"image {number} cannot be used: {cause}", param="messages", code=code)
