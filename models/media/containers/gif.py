"""GIF. Only the first frame is read."""

import io

from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Image


def open_gif(data: bytes) -> Image:
    return _FirstFrame(io.BytesIO(data))


class _FirstFrame(GifImageFile):
    """Keeps Pillow from allocating the second frame's backdrop before the size is checked."""

    @property
    def disposal_method(self) -> int:
        return 0

    @disposal_method.setter
    def disposal_method(self, method: int) -> None:
        pass
