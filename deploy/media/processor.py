"""Puts a request's pictures into its prompt, scaled down if they would not fit otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.errors import RequestError
from eyrie.cluster.scheduler.request import PromptImage
from eyrie.deploy.api.protocol.image_parts import ImageFile
from eyrie.deploy.media.layouts import ImageInput, LayoutCache
from eyrie.deploy.media.loader import refuse_image
from eyrie.models.multimodal import ImageLayout, MultimodalModel

_FEWEST_ROWS = 64  # a smaller picture shows too little, and the client had better get an error
# Coarse steps, so that a picture keeps its size, and its cached KV, as a conversation grows.
_STEP = 0.8


class _Sized(NamedTuple):
    image_input: ImageInput
    layout: ImageLayout
    aspect_ratio: float
    is_scaled_down: bool = False

    @property
    def num_rows(self) -> int:
        return len(self.layout.embedding_offsets)

    @property
    def num_tokens(self) -> int:
        return len(self.layout.token_ids)


class ImageProcessor:
    def __init__(self, plan: PipelinePlan, model: MultimodalModel) -> None:
        self._model, self._layouts = model, LayoutCache(model)
        self._row_bytes = model.embedding_size * plan.device_config.dtype.itemsize
        cache_rows = plan.scheduler_config.encoder_cache_bytes // self._row_bytes
        self._most_rows = max(1, min(cache_rows, plan.max_model_len))
        self._fewest_rows = max(1, min(_FEWEST_ROWS, self._most_rows // 16))

    async def place(
        self, token_ids: list[int], files: Sequence[ImageFile], max_length: int, cache_salt: str
    ) -> tuple[list[int], list[PromptImage]]:
        """Replace each marker token with its picture's layout.

        The result passes `max_length` only if it does so with every picture at its smallest.
        """
        image_inputs = [
            image_input for file in files for image_input in self._pages_of(file, cache_salt)
        ]
        markers = [at for at, token in enumerate(token_ids) if token == self._model.marker_id]
        if len(markers) != len(image_inputs):
            raise RequestError(
                f"the model's chat template placed {len(markers)} of the {len(image_inputs)} images; "
                "put images in user messages"
            )
        whole = [
            _Sized(image_input, *await self._layouts.look_up(image_input))
            for image_input in image_inputs
        ]
        fitted = await self._fit(whole, max_length - (len(token_ids) - len(markers)))

        prompt, images, done = list[int](), list[PromptImage](), 0
        for number, (marker, sized) in enumerate(zip(markers, fitted, strict=True), 1):
            prompt += token_ids[done:marker]
            image = self._put_at(len(prompt), sized)
            # With a token between any two images no step needs both, even for a drafter that
            # reads one row ahead. A cache that holds one image can then serve any prompt.
            if images and images[-1].positions[-1] + 1 == image.positions[0]:
                raise RequestError(
                    f"the model's chat template leaves no token between images {number - 1} and "
                    f"{number}; put some text there"
                )
            images.append(image)
            prompt += sized.layout.token_ids
            done = marker + 1
        return prompt + token_ids[done:], images

    def _pages_of(self, file: ImageFile, cache_salt: str) -> list[ImageInput]:
        model, options = self._model, file.image_url
        settings = model.default_settings
        if options.areas:
            try:
                settings = model.limit_pixels(settings, **options.areas)
            except ValueError as error:
                raise refuse_image(file.number, file.param, error, "invalid_value") from None
        if options.detail == "low":
            settings = model.low_detail_settings(settings)
        return [ImageInput(file, page, settings, cache_salt) for page in range(file.num_pages)]

    async def _fit(self, whole: list[_Sized], max_tokens: int) -> list[_Sized]:
        """The largest pictures give way first: all share one limit, which falls until they fit."""
        fitted = whole
        for limit in self._row_limits():
            is_cached_whole = all(each.num_rows <= self._most_rows for each in fitted)
            if is_cached_whole and sum(each.num_tokens for each in fitted) <= max_tokens:
                break
            expected = sum(each.num_tokens * min(1, limit / each.num_rows) for each in whole)
            if expected <= max_tokens or limit == self._fewest_rows:
                fitted = [await self._scale_down(each, limit) for each in whole]
        return fitted

    def _row_limits(self) -> Iterator[int]:
        limit = self._most_rows
        while limit > self._fewest_rows:
            yield limit
            limit = int(limit * _STEP)
        yield self._fewest_rows

    async def _scale_down(self, whole: _Sized, max_rows: int) -> _Sized:
        if whole.num_rows <= max_rows:
            return whole
        settings = self._model.limit_embeddings(
            whole.image_input.settings, max_rows, whole.aspect_ratio
        )
        image_input = replace(whole.image_input, settings=settings)
        smaller = _Sized(
            image_input, *await self._layouts.look_up(image_input), is_scaled_down=True
        )
        return smaller if smaller.num_rows < whole.num_rows else whole

    def _put_at(self, start: int, sized: _Sized) -> PromptImage:
        image_input, layout = sized.image_input, sized.layout
        return PromptImage(
            image_input.digest,
            image_input.file.data,
            [start + offset for offset in layout.embedding_offsets],
            sized.num_rows * self._row_bytes,
            layout.grid,
            image_input.page,
            image_input.settings,
            sized.is_scaled_down,
        )
