"""Identifies pictures, and remembers which prompt tokens each one becomes."""

import hashlib
import json
import threading
from collections import OrderedDict

from PIL import Image

from eyrie.cluster.errors import StartupError
from eyrie.models.errors import ImageError, first_line
from eyrie.models.multimodal import ImageLayout, MultimodalModel
from eyrie.models.pictures import decode_picture

_CAPACITY = 1024


class LayoutCache:
    """A known picture is neither decoded nor preprocessed again. Safe to share among threads."""

    def __init__(self, model: MultimodalModel) -> None:
        self.model = model
        settings = json.dumps(model.image_settings, sort_keys=True)
        self._settings_digest = hashlib.sha256(settings.encode()).digest()
        self._layouts: OrderedDict[bytes, ImageLayout] = OrderedDict()
        self._lock = threading.Lock()
        try:
            model.lay_out(Image.new("RGB", (64, 64)))
        except Exception as error:  # transformers validates with errors of many kinds
            raise StartupError(
                f"the image processor of {model.checkpoint.name} fails with "
                f"--mm-processor-kwargs {settings}: {first_line(error)}"
            ) from None

    def look_up(self, data: bytes) -> tuple[bytes, ImageLayout]:
        """The digest covers the whole file, so its shape, palette and orientation all count."""
        digest = hashlib.sha256(self._settings_digest + data).digest()
        with self._lock:
            layout = self._layouts.get(digest)
        layout = layout or self._lay_out(data)
        with self._lock:
            self._layouts[digest] = layout
            self._layouts.move_to_end(digest)
            if len(self._layouts) > _CAPACITY:
                self._layouts.popitem(last=False)
        return digest, layout

    def _lay_out(self, data: bytes) -> ImageLayout:
        image = decode_picture(data)
        try:
            return self.model.lay_out(image)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            size = f"{image.width}x{image.height}"
            raise ImageError(f"the model cannot take {size} pixels: {first_line(error)}") from None
