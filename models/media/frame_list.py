"""Reads a video that was sent as a list of image files."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import msgpack
from PIL import Image

from eyrie.models.errors import ImageError
from eyrie.models.media.clip import Clip, ClipReader, check_frame_size
from eyrie.models.media.decode import Pixels, decode_image


class FrameListReader(ClipReader):
    def __init__(self, data: bytes) -> None:
        self._files = msgpack.decode(data, type=list[bytes])
        self._shape = self._decode(0).shape
        check_frame_size(self._shape[2], self._shape[1])

    def probe(self) -> Clip:
        _, height, width = self._shape
        return Clip(width, height, len(self._files), fps=1.0)

    def frames(self, indices: Sequence[int], width: int, height: int) -> Iterator[Pixels]:
        for index in indices:
            if (pixels := self._decode(index)).shape != self._shape:
                own, first = (f"{shape[2]}x{shape[1]}" for shape in (pixels.shape, self._shape))
                raise ImageError(
                    f"frame {index + 1} has {own} pixels, and frame 1 has {first}; use one size"
                )
            planes = (Image.fromarray(plane).resize((width, height)) for plane in pixels)
            yield np.stack(list(map(np.asarray, planes)))

    def _decode(self, index: int) -> Pixels:
        try:
            return decode_image(self._files[index])
        except ImageError as error:
            raise ImageError(f"{error} (frame {index + 1})") from None
