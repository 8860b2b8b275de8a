"""Identifies pictures, and remembers which prompt tokens each one becomes."""

import asyncio
import hashlib
import json
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from eyrie.cluster.errors import StartupError
from eyrie.models.errors import ImageError, first_line
from eyrie.models.multimodal import ImageLayout, MultimodalModel
from eyrie.models.pictures import decode_picture

_CAPACITY = 1024


class LayoutCache:
    """A known picture is neither decoded nor preprocessed again."""

    def __init__(self, model: MultimodalModel) -> None:
        self.model = model
        settings = json.dumps(model.image_settings, sort_keys=True)
        self._settings_digest = hashlib.sha256(settings.encode()).digest()
        self._layouts: OrderedDict[bytes, ImageLayout] = OrderedDict()
        self._lock = threading.Lock()
        # Few, as a large picture takes much memory; apart, so that no other request waits for one.
        self._threads = ThreadPoolExecutor(2, "eyrie-pictures")
        try:
            model.lay_out(model.preprocess(Image.new("RGB", (64, 64))))
        except Exception as error:  # transformers validates with errors of many kinds
            raise StartupError(
                f"the image processor of {model.checkpoint.name} fails with "
                f"--mm-processor-kwargs {settings}: {first_line(error)}"
            ) from None

    async def look_up(self, data: bytes) -> tuple[bytes, ImageLayout]:
        digest = await asyncio.to_thread(self._digest, data)
        if layout := self._recall(digest):
            return digest, layout
        # A job that is still queued is dropped when its request is cancelled.
        return digest, await asyncio.wrap_future(self._threads.submit(self._learn, digest, data))

    def _recall(self, digest: bytes) -> ImageLayout | None:
        with self._lock:
            if digest in self._layouts:
                self._layouts.move_to_end(digest)
            return self._layouts.get(digest)

    def _learn(self, digest: bytes, data: bytes) -> ImageLayout:
        layout = self._recall(digest) or self._lay_out(data)  # an earlier job may have had it too
        with self._lock:
            self._layouts[digest] = layout
            if len(self._layouts) > _CAPACITY:
                self._layouts.popitem(last=False)
        return layout

    def _digest(self, data: bytes) -> bytes:
        """Of the whole file, so that its shape, palette and orientation all count."""
        return hashlib.sha256(self._settings_digest + data).digest()

    def _lay_out(self, data: bytes) -> ImageLayout:
        image = decode_picture(data)
        try:
            return self.model.lay_out(self.model.preprocess(image))
        except (ValueError, RuntimeError, ArithmeticError) as error:
            size = f"{image.width}x{image.height}"
            raise ImageError(f"the model cannot take {size} pixels: {first_line(error)}") from None
