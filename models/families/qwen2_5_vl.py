"""Qwen2.5-VL: an image is one grid of embeddings, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families import qwen2
from eyrie.models.multimodal import (
    PAGE_PIXELS,
    ImageLayout,
    ImageSettings,
    MultimodalModel,
    longer_side,
)
from eyrie.models.rope import Axis
from eyrie.models.spec import DecoderSpec, TensorNames

_RENAMES = (
    (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    (r"^visual\.", "model.visual."),
)
_SIZE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # all four are areas


def describe(config: Any) -> DecoderSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    spec = with_sectioned_mrope(qwen2.describe(config.text_config), sections)
    is_tied = config.tie_word_embeddings
    return replace(spec, names=TensorNames("model.language_model", "lm_head", is_tied, _RENAMES))


def with_sectioned_mrope(spec: DecoderSpec, sections: Sequence[int]) -> DecoderSpec:
    """The first frequencies follow the time axis, the next the height and the last the width."""
    num_frequencies = spec.caches[0].heads.head_dim // 2
    if len(sections) != 3 or sum(sections) != num_frequencies:
        raise CheckpointError(
            f"mrope_section {list(sections)} is not three parts of {num_frequencies} frequencies"
        )
    time, height, width = sections
    return spec.with_rope(
        axes=(Axis.TIME,) * time + (Axis.HEIGHT,) * height + (Axis.WIDTH,) * width
    )


class QwenVL(MultimodalModel):
    encoder_modules = ("model.visual",)

    @property
    def default_settings(self) -> ImageSettings:
        """Qwen's model cards and vLLM use names that transformers is retiring."""
        settings = super().default_settings
        areas = {new: area for old, new in _SIZE_NAMES.items() if (area := settings.pop(old, None))}
        if areas:
            settings["size"] = dict(settings.get("size") or self.processor.image_processor.size)
            settings["size"] |= areas
        return settings

    def page_side(self, aspect_ratio: float) -> int:
        size = self.size_in(self.default_settings)
        area = min(max(PAGE_PIXELS, size["shortest_edge"]), size["longest_edge"])
        return longer_side(area, aspect_ratio)

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        tower = self.config.vision_config
        pixels_per_embedding = (tower.patch_size * tower.spatial_merge_size) ** 2
        return self.limit_size(settings, max_embeddings * pixels_per_embedding)

    def limit_pixels(self, settings: ImageSettings, **areas: int) -> ImageSettings:
        """A request cannot raise the server's own maximum, which bounds the encoder's memory."""
        if "max_pixels" in areas:
            settings = self.limit_size(settings, areas["max_pixels"])
        size = self.size_in(settings)
        least, limit = areas.get("min_pixels", size["shortest_edge"]), size["longest_edge"]
        if least > limit:
            raise ValueError(f"min_pixels is {least}, but it may have at most {limit} pixels")
        return settings | {"size": size | {"shortest_edge": least}}

    def get_layout(self, inputs: Any) -> ImageLayout:
        tower = self.config.vision_config
        if inputs.pixel_values.shape[1] != 3 * tower.temporal_patch_size * tower.patch_size**2:
            raise ValueError(f"patch_size must be {tower.patch_size}, as the encoder's is")
        _, height, width = (inputs.image_grid_thw[0] // tower.spatial_merge_size).tolist()
        return replace(super().get_layout(inputs), grid=(height, width))

    def encode(self, inputs: Any) -> Tensor:
        features = self.network.model.visual(inputs.pixel_values, inputs.image_grid_thw)
        embeddings: Tensor = features.pooler_output
        return embeddings
