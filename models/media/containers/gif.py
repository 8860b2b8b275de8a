"""GIF, of which the first frame is read."""

import io

from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Image


def open_gif(data: bytes) -> Image:
    return _FirstFrame(io.BytesIO(data))


class _FirstFrame(GifImageFile):
    """Or opening would fill a backdrop for the second frame, before any size could be checked."""

    @property
    def disposal_method(self) -> int:
        return 0

    @disposal_method.setter
    def disposal_method(self, method: int) -> None:
        pass
