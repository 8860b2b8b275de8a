"""Hashes images, and caches the prompt tokens that each one becomes."""

import asyncio
import hashlib
import json
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from eyrie.cluster.errors import StartupError
from eyrie.deploy.chat.conversation import ImageFile
from eyrie.deploy.media.refusals import refuse_image
from eyrie.models.errors import ImageError, first_line
from eyrie.models.media.decode import blank_image, decode_image
from eyrie.models.multimodal import ImageLayout, ImageSettings, MultimodalModel

_CAPACITY = 1024


@dataclass(frozen=True)
class ImageInput:
    """One page of a file, with its settings for the image processor."""

    file: ImageFile
    page: int
    settings: ImageSettings
    cache_salt: str

    @cached_property
    def digest(self) -> bytes:
        """The hash covers the whole file, so that its shape, palette and orientation all count."""
        rest = json.dumps([self.page, self.settings, self.cache_salt], sort_keys=True)
        return hashlib.sha256(self.file.file_hash + rest.encode()).digest()


class Measured(NamedTuple):
    layout: ImageLayout
    aspect_ratio: float  # the longer side over the shorter


class LayoutCache:
    """An image that is in the cache is not decoded again."""

    def __init__(self, model: MultimodalModel) -> None:
        self.model = model
        self._known: OrderedDict[bytes, Measured] = OrderedDict()
        self._lock = threading.Lock()
        # There are few threads, since a large image takes much memory. They are a separate pool, so
        # that requests without new images never wait for them.
        self._threads = ThreadPoolExecutor(2, "eyrie-images")
        try:
            for settings in (
                model.default_settings,
                model.low_detail_settings(model.default_settings),
            ):
                model.get_layout(model.preprocess(blank_image(64, 64), settings))
        except Exception as error:  # transformers validates with errors of many kinds
            raise StartupError(
                f"the image processor of {model.checkpoint.name} fails with "
                f"--mm-processor-kwargs {json.dumps(model.image_settings)}: {first_line(error)}"
            ) from None

    async def look_up(self, image_input: ImageInput) -> Measured:
        if known := self._recall(image_input.digest):
            return known
        try:  # a job that is still queued is dropped when its request is cancelled
            return await asyncio.wrap_future(self._threads.submit(self._learn, image_input))
        except ImageError as error:
            file = image_input.file
            where = f" (page {image_input.page + 1})" if file.num_pages > 1 else ""
            raise refuse_image(file.number, file.source, f"{error}{where}") from None

    def _recall(self, digest: bytes) -> Measured | None:
        with self._lock:
            if digest in self._known:
                self._known.move_to_end(digest)
            return self._known.get(digest)

    def _learn(self, image_input: ImageInput) -> Measured:
        # An earlier job may have had the same image.
        measured = self._recall(image_input.digest) or self._measure(image_input)
        with self._lock:
            self._known[image_input.digest] = measured
            if len(self._known) > _CAPACITY:
                self._known.popitem(last=False)
        return measured

    def _measure(self, image_input: ImageInput) -> Measured:
        pixels = decode_image(image_input.file.data, image_input.page)
        _, height, width = pixels.shape
        try:
            layout = self.model.measure(pixels, image_input.settings)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            reason = first_line(error)
            raise ImageError(f"the model cannot take {width}x{height} pixels: {reason}") from None
        return Measured(layout, max(height, width) / min(height, width))
