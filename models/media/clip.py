"""What is known of a video before its frames are decoded, and the file that holds decoded ones."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eyrie.models.errors import ImageError
from eyrie.models.media.decode import Pixels, decode_image

Frames = NDArray[np.uint8]  # [frames, 3, height, width]

MAX_PIXELS = 21_000_000  # a 6K screen has 6,016 by 3,384
MAX_SIDE = 16_384
# Frames are kept until their request ends, so the decoder scales them down to these.
_MAX_FRAME_PIXELS = 1280 * 720
_MAX_TOTAL_PIXELS = 32 << 20


@dataclass(frozen=True)
class Clip:
    """A video as a player shows it: upright, with square pixels and at a constant frame rate."""

    width: int
    height: int
    num_frames: int
    fps: float

    @property
    def duration(self) -> float:
        return self.num_frames / self.fps

    def scaled_for(self, num_sampled: int) -> Self:
        """The clip at the size at which so many of its frames are decoded."""
        max_pixels = min(_MAX_FRAME_PIXELS, _MAX_TOTAL_PIXELS // num_sampled)
        scale = min(1, math.sqrt(max_pixels / (self.width * self.height)))
        width, height = (max(1, round(side * scale)) for side in (self.width, self.height))
        return replace(self, width=width, height=height)


class ClipReader(ABC):
    """Runs in a decoder's process, and is built from the bytes of a file."""

    @abstractmethod
    def probe(self) -> Clip: ...

    @abstractmethod
    def frames(self, indices: Sequence[int], width: int, height: int) -> Iterator[Pixels]:
        """The frames at these indices, which ascend, scaled to this size."""

    def read(self, indices: list[int], width: int, height: int, group_size: int) -> list[bytes]:
        """A file for each group of frames. The last group may be short."""
        frames = self.frames(indices, width, height)
        return list(map(pack_frames, iter(lambda: list(islice(frames, group_size)), [])))


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageError(
            f"its frames have {width}x{height} pixels, and the limit is {MAX_PIXELS:,}, "
            f"and {MAX_SIDE:,} a side; scale it down"
        )


def pack_frames(frames: Sequence[Pixels]) -> bytes:
    """A PNG with the frames one below the other, which travels to the encoder as any image does."""
    file = io.BytesIO()
    Image.fromarray(np.concatenate(frames, 1).transpose(1, 2, 0)).save(
        file, "PNG", compress_level=1
    )
    return file.getvalue()


def unpack_frames(data: bytes, num_frames: int) -> Frames:
    pixels = decode_image(data)
    return pixels.reshape(3, num_frames, -1, pixels.shape[2]).swapaxes(0, 1)
