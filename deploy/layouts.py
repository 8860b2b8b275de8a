"""Identifies pictures, and remembers which prompt tokens each one becomes."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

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
        self._layouts: OrderedDict[bytes, Future[ImageLayout]] = OrderedDict()
        # Few, as a large picture takes much memory; apart, so that no other request waits for one.
        self._threads = ThreadPoolExecutor(2, "eyrie-pictures")
        try:
            model.lay_out(Image.new("RGB", (64, 64)))
        except Exception as error:  # transformers validates with errors of many kinds
            raise StartupError(
                f"the image processor of {model.checkpoint.name} fails with "
                f"--mm-processor-kwargs {settings}: {first_line(error)}"
            ) from None

    async def look_up(self, data: bytes) -> tuple[bytes, ImageLayout]:
        digest = await asyncio.to_thread(self._digest, data)
        layout = self._layouts.pop(digest, None) or self._threads.submit(self._lay_out, data)
        self._layouts[digest] = layout
        if len(self._layouts) > _CAPACITY:
            self._layouts.popitem(last=False)
        result = asyncio.wrap_future(layout)
        result.add_done_callback(lambda done: self._forget_if_failed(digest, done))
        return digest, await asyncio.shield(result)  # other requests may be waiting for it too

    def _forget_if_failed(self, digest: bytes, result: "asyncio.Future[ImageLayout]") -> None:
        if not result.cancelled() and result.exception():  # its trace would keep the file alive
            self._layouts.pop(digest, None)

    def _digest(self, data: bytes) -> bytes:
        """Of the whole file, so that its shape, palette and orientation all count."""
        return hashlib.sha256(self._settings_digest + data).digest()

    def _lay_out(self, data: bytes) -> ImageLayout:
        image = decode_picture(data)
        try:
            return self.model.lay_out(image)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            size = f"{image.width}x{image.height}"
            raise ImageError(f"the model cannot take {size} pixels: {first_line(error)}") from None
