"""Puts a request's images into its prompt, and scales them down if they would not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import ImageFile, VideoFrames
from eyrie.deploy.chat.truncation import Truncation
from eyrie.deploy.media.layouts import ImageInput, LayoutCache
from eyrie.deploy.media.refusals import refuse_image
from eyrie.deploy.media.request_settings import with_part_options
from eyrie.models.multimodal import ImageLayout, ImageSettings, MultimodalModel

_MIN_EMBEDDINGS = 64  # a smaller image shows too little, so the client gets an error instead
# Coarse steps, so that an image keeps its size, and its cached KV, as a conversation grows.
SHRINKING_STEP = 0.8


class _Sized(NamedTuple):
    image_input: ImageInput
    layout: ImageLayout
    aspect_ratio: float
    is_scaled_down: bool = False

    @property
    def num_embeddings(self) -> int:
        return len(self.layout.embedding_offsets)

    @property
    def num_tokens(self) -> int:
        return len(self.layout.token_ids)


class ImageProcessor:
    def __init__(self, plan: PipelinePlan, model: MultimodalModel) -> None:
        self.model, self._layouts = model, LayoutCache(model)
        self.embedding_bytes = model.embedding_size * plan.device_config.dtype.itemsize
        self.max_embeddings = plan.max_image_embeddings(model)
        self._min_embeddings = max(1, min(_MIN_EMBEDDINGS, self.max_embeddings // 16))

    async def insert_images(
        self,
        token_ids: list[int],
        files: Sequence[ImageFile | VideoFrames],
        max_length: int,
        cache_salt: str,
        settings: ImageSettings,
        truncation: Truncation | None = None,
    ) -> tuple[list[int], list[PromptImage]]:
        """Replace each marker token with its image's layout.

        The result passes `max_length` only if it does so with every image at its smallest.
        """
        image_inputs = [
            page for file in files for page in self._pages_of(file, settings, cache_salt)
        ]
        markers = self._find_markers(token_ids)
        if len(markers) != len(image_inputs):
            raise RequestError(
                f"the model's chat template placed {len(markers)} of the {len(image_inputs)} "
                "images; put images in user messages"
            )
        originals = [
            each
            if isinstance(each, VideoFrames)
            else _Sized(each, *await self._layouts.look_up(each))
            for each in image_inputs
        ]
        if truncation:
            token_ids, originals = self._truncate(token_ids, originals, truncation)
            markers = self._find_markers(token_ids)
        stills = [each for each in originals if isinstance(each, _Sized)]
        num_fixed = sum(each.num_tokens for each in originals if isinstance(each, VideoFrames))
        num_fixed += len(token_ids) - len(markers)
        fitted = iter(await self._fit(stills, max_length - num_fixed))

        prompt, images, done = list[int](), list[PromptImage](), 0
        for number, (marker, item) in enumerate(zip(markers, originals, strict=True), 1):
            prompt += token_ids[done:marker]
            if isinstance(item, VideoFrames):
                own_ids, own = item.token_ids, [_moved(len(prompt), each) for each in item.images]
            else:
                sized = next(fitted)
                own_ids, own = sized.layout.token_ids, [self._put_at(len(prompt), sized)]
            # With a token between any two images no step needs both, even for a drafter with a
            # lookahead of 1. A cache that holds one image can then serve any prompt.
            if images and images[-1].positions[-1] + 1 == own[0].positions[0]:
                raise RequestError(
                    f"the model's chat template leaves no token between images {number - 1} and "
                    f"{number}; put some text there"
                )
            images += own
            prompt += own_ids
            done = marker + 1
        return prompt + token_ids[done:], images

    def _find_markers(self, token_ids: list[int]) -> list[int]:
        return [at for at, token in enumerate(token_ids) if token == self.model.marker_id]

    def _truncate(
        self, token_ids: list[int], images: list[_Sized | VideoFrames], truncation: Truncation
    ) -> tuple[list[int], list[_Sized | VideoFrames]]:
        """An image that the cut would pass through is dropped."""
        lengths = [1] * len(token_ids)
        for marker, image in zip(self._find_markers(token_ids), images, strict=True):
            lengths[marker] = image.num_tokens
        kept = token_ids[truncation.keep_whole(lengths)]
        return kept, images[truncation.keep(len(self._find_markers(kept)))]

    def _pages_of(
        self, file: ImageFile | VideoFrames, settings: ImageSettings, cache_salt: str
    ) -> Sequence[ImageInput | VideoFrames]:
        """One item for each of the file's markers."""
        if isinstance(file, VideoFrames):
            return [file]
        try:
            settings = with_part_options(self.model, settings, file.source)
        except ValueError as error:
            raise refuse_image(file.number, file.source, error, "invalid_value") from None
        return [ImageInput(file, page, settings, cache_salt) for page in range(file.num_pages)]

    async def _fit(self, originals: list[_Sized], max_tokens: int) -> list[_Sized]:
        """The largest images shrink first: they all share one limit, which falls until they fit."""
        fitted = originals
        for limit in self._embedding_limits():
            is_cached_whole = all(each.num_embeddings <= self.max_embeddings for each in fitted)
            if is_cached_whole and sum(each.num_tokens for each in fitted) <= max_tokens:
                break
            expected = sum(
                each.num_tokens * min(1, limit / each.num_embeddings) for each in originals
            )
            if expected <= max_tokens or limit == self._min_embeddings:
                fitted = [await self._scale_down(each, limit) for each in originals]
        return fitted

    def _embedding_limits(self) -> Iterator[int]:
        limit = self.max_embeddings
        while limit > self._min_embeddings:
            yield limit
            limit = int(limit * SHRINKING_STEP)
        yield self._min_embeddings

    async def _scale_down(self, originals: _Sized, max_embeddings: int) -> _Sized:
        if originals.num_embeddings <= max_embeddings:
            return originals
        settings = self.model.limit_embeddings(
            originals.image_input.settings, max_embeddings, originals.aspect_ratio
        )
        image_input = replace(originals.image_input, settings=settings)
        smaller = _Sized(
            image_input, *await self._layouts.look_up(image_input), is_scaled_down=True
        )
        return smaller if smaller.num_embeddings < originals.num_embeddings else originals

    def _put_at(self, start: int, sized: _Sized) -> PromptImage:
        image_input, layout = sized.image_input, sized.layout
        return PromptImage(
            image_input.digest,
            image_input.file.data,
            [start + offset for offset in layout.embedding_offsets],
            sized.num_embeddings * self.embedding_bytes,
            layout.grid,
            image_input.page,
            image_input.settings,
            sized.is_scaled_down,
        )


def _moved(start: int, image: PromptImage) -> PromptImage:
    return replace(image, positions=[start + offset for offset in image.positions])
