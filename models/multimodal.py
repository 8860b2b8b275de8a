"""The contract between a vision family and the framework, and who may consume image rows."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeGuard

from PIL.Image import Image
from torch import Tensor

from eyrie.models.checkpoint import Checkpoint
from eyrie.models.spec import DecoderSpec
from eyrie.models.weights import Weights

logger = logging.getLogger(__name__)


class ImageRows(NamedTuple):
    rows: Tensor  # [n, width]
    indices: Tensor  # [n], the packed token that each row belongs to


@dataclass(frozen=True)
class ImageLayout:
    """The tokens that stand for one image in a prompt."""

    token_ids: tuple[int, ...]
    row_offsets: tuple[int, ...]  # which of them take an encoder row; the rest are plain text

    def __post_init__(self) -> None:
        # A token between any two images means that no step needs both at once, even for a drafter
        # that reads one row ahead. A cache that holds one image can then serve any prompt.
        if not self.row_offsets or self.row_offsets[-1] == len(self.token_ids) - 1:
            raise ValueError("an image must take rows, and end with a token that takes none")


class SupportsMultiModalEmbeddings(Protocol):
    """A model that consumes the encoder's rows. It says so by inheriting from this."""

    supports_multimodal_embeddings: ClassVar[bool] = True

    def fuse_embeddings(self, text: Tensor, images: ImageRows) -> Tensor:
        """Put image rows in place of their placeholders' embeddings."""
        return text.index_copy(0, images.indices, images.rows)


def accepts_image_rows(
    drafter: object, target_takes_images: bool
) -> TypeGuard[SupportsMultiModalEmbeddings]:
    """The one place that decides whether a loaded drafter is sent image rows."""
    if not target_takes_images:
        return False
    if getattr(drafter, "supports_multimodal_embeddings", False) is True:
        return True
    logger.warning(
        "%s does not take image embeddings: it sees images through the target's taps only",
        type(drafter).__name__,
    )
    return False


class MultimodalModel(SupportsMultiModalEmbeddings):
    """What a vision family implements. Caching, chunking and routing are the framework's.

    Three processes each hold an instance and use their own part of it, so construction must be
    cheap: the front end lays images out, the encoder encodes them, the first stage fuses them.
    """

    def __init__(
        self, checkpoint: Checkpoint, spec: DecoderSpec, image_settings: Mapping[str, Any]
    ) -> None:
        self.checkpoint, self.spec, self.image_settings = checkpoint, spec, image_settings

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    @property
    def row_width(self) -> int:
        """The width of a cached row. A family with extra embeddings packs them side by side."""
        return self.spec.width

    @property
    @abstractmethod
    def marker_id(self) -> int:
        """The token that the chat template writes for an image, which its layout replaces."""

    @abstractmethod
    def lay_out(self, image: Image) -> ImageLayout: ...

    @abstractmethod
    def load_encoder(self, weights: Weights) -> None: ...

    @abstractmethod
    def encode(self, image: Image) -> Tensor:
        """One row for each of the layout's `row_offsets`, in order."""

    def after_full_embeddings(self, rows: Tensor) -> Tensor:
        """A hook on the encoder, for all of one image's rows before they are cached."""
        return rows

    def after_active_embeddings(self, rows: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """A hook on the first stage, for the rows in one batch.

        Returns the rows to fuse, and any extra rows to add after the numbered layers.
        """
        return rows, {}
