"""A Pixtral processor that sizes and resamples images as Mistral's own code does."""

from typing import Any

import torch
from torch import Tensor
from transformers import PixtralImageProcessor, PixtralProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from eyrie.models.loading.mistral.tekken import TekkenTokenizer


class _MistralImageProcessor(PixtralImageProcessor):
    def resize(  # type: ignore[override]
        self, image: Tensor, size: Any, patch_size: Any, resample: Any = None, **_: Any
    ) -> Tensor:
        """transformers rounds a side down, which can lose a row of patches, and antialiases."""
        sides, patch = image.shape[-2:], patch_size.height
        limits = (size.longest_edge,) * 2 if size.longest_edge else (size.height, size.width)
        ratio = max(1, *(side / limit for side, limit in zip(sides, limits, strict=True)))
        height, width = (-(-max(round(side / ratio), 1) // patch) * patch for side in sides)
        resized = SizeDict(height=height, width=width)
        # One colour at a time, since a large photo takes hundreds of megabytes in float32.
        planes = [
            TorchvisionBackend.resize(self, plane.float(), resized, resample, antialias=False)
            for plane in image.split(1, -3)
        ]
        return torch.cat(planes, -3)


def build_processor(tokenizer: TekkenTokenizer, config: Any) -> Any:
    tower = config.vision_config
    size = {"longest_edge": tokenizer.max_image_size or tower.image_size}
    merge_size = getattr(config, "spatial_merge_size", 1)
    images = _MistralImageProcessor(size=size)
    return PixtralProcessor(images, tokenizer, tower.patch_size, merge_size)
