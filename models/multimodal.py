"""The interface of a vision family, and of any model that consumes image embeddings."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeGuard

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.configs import load_config, load_processor
from eyrie.models.loading.weights import Weights
from eyrie.models.media.clip import Clip, Frames
from eyrie.models.media.decode import Pixels, blank_image
from eyrie.models.spec import DecoderSpec

logger = logging.getLogger(__name__)

LOW_DETAIL_GRID = 16  # embeddings along each side, in the families that have no tiles
PAGE_PIXELS = 1240 * 1754  # A4 at 150 dots per inch, where small print is still sharp
DEFAULT_FPS = 2  # for a model whose processor states no rate at which to sample videos

ImageSettings = dict[str, Any]  # keyword arguments for transformers' image processor


def longest_grid_side(num_cells: int, aspect_ratio: float) -> int:
    """The longer side of the largest grid with this aspect ratio and at most `num_cells`."""
    sides = range(1, num_cells + 1)
    return max((n for n in sides if n * math.ceil(n / aspect_ratio) <= num_cells), default=0)


def longer_side(num_pixels: int, aspect_ratio: float) -> int:
    """The longer side of an image with this area and aspect ratio."""
    return math.ceil(math.sqrt(num_pixels * aspect_ratio))


class ImageEmbeddings(NamedTuple):
    embeddings: Tensor  # [n, hidden size]
    indices: Tensor  # [n], the index in the batch of each one's token


@dataclass(frozen=True)
class ImageLayout:
    """The tokens that stand for one image in a prompt."""

    token_ids: tuple[int, ...]
    embedding_offsets: tuple[int, ...]  # the tokens that take an embedding; the rest are plain text
    grid: tuple[int, ...] | None = None  # for M-RoPE: height, width and, for a video, its times

    def __post_init__(self) -> None:
        if not self.embedding_offsets:
            raise ValueError("the processor wrote no token with the model's image_token_id")
        if self.grid:
            height, width, *times = self.grid
            if height * width * max(1, len(times)) != len(self.embedding_offsets):
                raise ValueError(
                    f"{len(self.embedding_offsets)} embeddings do not fill a grid of {self.grid}"
                )


@dataclass(frozen=True)
class VideoLayout:
    """A video in a prompt: image markers between texts.

    Its frames are encoded and cached in groups, each of which is an image to the scheduler.
    """

    texts: list[str]  # one before each marker, and one after the last
    marker: ImageLayout  # the tokens that replace each marker
    settings: ImageSettings  # for `preprocess_frames`
    groups_per_marker: int = 1

    @property
    def embeddings_per_group(self) -> int:
        return len(self.marker.embedding_offsets) // self.groups_per_marker


def video_metadata(clip: Clip, indices: Sequence[int] = ()) -> Any:
    """transformers' description of a clip, from which these frames were sampled."""
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        clip.num_frames, clip.fps, duration=clip.duration, frames_indices=list(indices)
    )


class SupportsMultiModalEmbeddings(Protocol):
    """A model declares that it consumes image embeddings by inheriting from this."""

    supports_multimodal_embeddings: ClassVar[bool] = True

    def fuse_embeddings(self, text: Tensor, images: ImageEmbeddings) -> Tensor:
        """Put the image embeddings in place of their placeholder tokens' embeddings."""
        return text.index_copy(0, images.indices, images.embeddings)


def accepts_image_embeddings(
    drafter: object, target_takes_images: bool
) -> TypeGuard[SupportsMultiModalEmbeddings]:
    """The one place that decides whether a loaded drafter is sent image embeddings."""
    if not target_takes_images:
        return False
    if getattr(drafter, "supports_multimodal_embeddings", False) is True:
        return True
    logger.warning(
        "%s takes no image embeddings, and sees images only through the target's hidden states",
        type(drafter).__name__,
    )
    return False


class MultimodalModel(SupportsMultiModalEmbeddings):
    """What a vision family implements. The framework does the caching, chunking and routing.

    Three processes each hold an instance and use their own part of it, so construction must be
    cheap. The front end lays images out, the encoder encodes them, and the first stage fuses them.
    """

    encoder_modules: ClassVar[tuple[str, ...]]  # their names in transformers' model
    max_bidirectional_tokens: ClassVar[int]  # of an image, in a family with bidirectional layers

    def __init__(
        self, checkpoint: Checkpoint, spec: DecoderSpec, image_settings: Mapping[str, Any]
    ) -> None:
        self.checkpoint, self.spec, self.image_settings = checkpoint, spec, image_settings

    @staticmethod
    def has_tower(config: Mapping[str, Any]) -> bool:
        """Whether a checkpoint with this config.json takes images, or was saved without them."""
        return True

    @cached_property
    def config(self) -> Any:
        return load_config(self.checkpoint)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self.checkpoint)

    @property
    def embedding_size(self) -> int:
        """The size of a cached embedding. A family with extra embeddings concatenates them."""
        return self.spec.hidden_size

    @cached_property
    def marker_id(self) -> int:
        """The token that the chat template writes for an image, which its layout replaces."""
        return int(self.processor.image_token_id)

    @property
    def default_settings(self) -> ImageSettings:
        """The server's image settings, as the processor spells them."""
        return dict(self.image_settings)

    def with_defaults(self, image_settings: Mapping[str, Any]) -> Self:
        """As an adapter that was trained with these settings sees images. The server's prevail."""
        adapted = copy(self)
        adapted.image_settings = {**image_settings, **self.image_settings}
        return adapted

    def low_detail_settings(self, settings: ImageSettings) -> ImageSettings:
        """The settings for `detail: "low"`. They must never give an image more embeddings."""
        return self.limit_embeddings(settings, LOW_DETAIL_GRID**2, aspect_ratio=1)

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        """Settings that give an image at most `max_embeddings`, or else as few as it can have."""
        return settings

    def page_side(self, aspect_ratio: float) -> int:
        """The longer side at which to render a PDF's page. The default suits any resolution."""
        return longer_side(PAGE_PIXELS, aspect_ratio)

    def limit_pixels(self, settings: ImageSettings, **areas: int) -> ImageSettings:
        """Settings for a request's `min_pixels` and `max_pixels`. A `ValueError` refuses them."""
        raise ValueError(f'this model\'s processor has no {min(areas)}; use "detail": "low"')

    def limit_size(self, settings: ImageSettings, limit: int) -> ImageSettings:
        """Settings in which no number of the processor's `size` is above `limit`."""
        return settings | {"size": {k: min(v, limit) for k, v in self.size_in(settings).items()}}

    def size_in(self, settings: ImageSettings) -> dict[str, int]:
        from transformers.image_processing_utils import get_size_dict

        return dict(
            get_size_dict(settings.get("size") or dict(self.processor.image_processor.size))
        )

    def preprocess(self, pixels: Pixels, settings: ImageSettings) -> Any:
        """Run transformers' processor on a prompt that consists of this image alone."""
        axes = {"input_data_format": "channels_first"}  # its guess can be wrong for a tiny image
        return self.processor(
            text=self.processor.image_token,
            images=[pixels],
            add_special_tokens=False,
            return_tensors="pt",
            images_kwargs=settings | axes,
        )

    def measure(self, pixels: Pixels, settings: ImageSettings) -> ImageLayout:
        """The layout depends only on shapes, so the processor runs on the meta device."""
        shapes_only = {"device": "meta", "resample": Resampling.NEAREST}  # Lanczos needs a CPU
        return self.get_layout(self.preprocess(pixels, settings | shapes_only))

    def get_layout(self, inputs: Any) -> ImageLayout:
        """`inputs` is the result of `preprocess`. A `ValueError` refuses the image."""
        token_ids, image_token_id = tuple(inputs.input_ids[0].tolist()), self.config.image_token_id
        offsets = tuple(at for at, token_id in enumerate(token_ids) if token_id == image_token_id)
        return ImageLayout(token_ids, offsets)

    @property
    def frames_per_group(self) -> int:
        """The number of a video's frames that the encoder takes together."""
        return 1

    def sample_frames(self, clip: Clip, fps: float | None, max_frames: int) -> list[int]:
        """Ascending indices that span the clip. Without `fps`, the model's own rate applies."""
        count = min(round(clip.duration * (fps or DEFAULT_FPS)), max_frames, clip.num_frames)
        return [round(at) for at in np.linspace(0, clip.num_frames - 1, max(1, count))]

    def get_video_layout(
        self, clip: Clip, indices: Sequence[int], settings: ImageSettings, max_embeddings: int
    ) -> VideoLayout:
        """By default each frame is an image of low detail, after its time.

        `max_embeddings` is for a group, which gets as few as it can if it cannot keep to that.
        """
        blank, settings = blank_image(clip.width, clip.height), self.low_detail_settings(settings)
        if len((layout := self.measure(blank, settings)).embedding_offsets) > max_embeddings:
            aspect_ratio = max(clip.width, clip.height) / min(clip.width, clip.height)
            settings = self.limit_embeddings(settings, max_embeddings, aspect_ratio)
            layout = self.measure(blank, settings)
        first, *later = (f"Frame at {index / clip.fps:.1f} s:" for index in indices)
        return VideoLayout([first, *(f"\n{text}" for text in later), "\n"], layout, settings)

    def preprocess_frames(self, frames: Frames, settings: ImageSettings) -> Any:
        """What `encode` takes, for one group of frames."""
        return self.preprocess(frames[0], settings)

    def load_encoder(self, weights: Weights) -> None:
        """Sets `network` to transformers' model, in which only `encoder_modules` have weights."""
        from transformers import AutoModelForImageTextToText

        with torch.device("meta"):
            self.network: Any = AutoModelForImageTextToText.from_config(self.config)
        for name in self.encoder_modules:
            weights.under(name).load_vision_tower(self.network.get_submodule(name))

    @abstractmethod
    def encode(self, inputs: Any) -> Tensor:
        """One embedding for each of the layout's `embedding_offsets`. `inputs` is on the device."""

    def after_full_embeddings(self, embeddings: Tensor) -> Tensor:
        """A hook in the encoder, for all of one image's embeddings before they are cached."""
        return embeddings

    def after_active_embeddings(self, embeddings: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """A hook in the first stage, for the image embeddings of one batch.

        Returns the embeddings to fuse, and any extra ones to add after the numbered layers.
        """
        return embeddings, {}
