"""Mistral3, and Pixtral in LLaVA's wrapper: a grid of patches, with a break token per row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families import mistral, mistral4
from eyrie.models.loading.weights import Weights
from eyrie.models.media.decode import Pixels
from eyrie.models.multimodal import (
    ImageSettings,
    MultimodalModel,
    longest_grid_side,
)
from eyrie.models.spec import DecoderSpec, TensorNames

_RENAMES = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
    (r"^model\.(embed_tokens|layers|norm)\.", r"model.language_model.\1."),
    (r"^(vision_tower|multi_modal_projector)\.", r"model.\1."),
)


def describe(config: Any) -> DecoderSpec:
    if (tower := config.vision_config.model_type) != "pixtral":
        raise CheckpointError(f"a {tower!r} vision tower is not supported, only 'pixtral'")
    if (layer := config.vision_feature_layer) != -1:
        raise CheckpointError(f"vision_feature_layer is {layer}; only the last, -1, is supported")
    is_tied = config.tie_word_embeddings
    names = TensorNames("model.language_model", is_tied=is_tied, renames=_RENAMES)
    text = config.text_config
    spec = mistral4.describe(text) if text.model_type == "mistral4" else mistral.describe(text)
    return replace(spec, names=names)


class Pixtral(MultimodalModel):
    encoder_modules = ("model.vision_tower", "model.multi_modal_projector")

    def page_side(self, aspect_ratio: float) -> int:
        return max(self.size_in(self.default_settings).values())

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        pixels_per_side = self.processor.patch_size * self.processor.spatial_merge_size
        return self.limit_size(
            settings, longest_grid_side(max_embeddings, aspect_ratio) * pixels_per_side
        )

    def preprocess(self, pixels: Pixels, settings: ImageSettings) -> Any:
        """The processor fails on an image so thin that shrinking leaves it less than a pixel."""
        size = settings.get("size") or self.processor.image_processor.size
        edge = size if isinstance(size, int) else size.get("longest_edge")
        _, height, width = pixels.shape
        if edge and max(height, width) > edge * min(height, width):
            line = (edge, 1) if width > height else (1, edge)
            pixels = np.stack([np.asarray(Image.fromarray(plane).resize(line)) for plane in pixels])
        return super().preprocess(pixels, settings)

    def load_encoder(self, weights: Weights) -> None:
        super().load_encoder(weights)
        tower = self.config.vision_config
        if not getattr(tower, "rope_interleave", False):
            return

        def deinterleave(module: object, inputs: object, heads: Tensor) -> Tensor:
            """Mistral's own weights pair neighbours, and transformers the halves of a head."""
            return torch.unflatten(heads, -1, (tower.num_attention_heads, -1, 2)).mT.flatten(-3)

        for layer in self.network.model.vision_tower.transformer.layers:
            layer.attention.q_proj.register_forward_hook(deinterleave)
            layer.attention.k_proj.register_forward_hook(deinterleave)

    def encode(self, inputs: Any) -> Tensor:
        features = self.network.model.get_image_features(
            pixel_values=inputs.pixel_values, image_sizes=inputs.image_sizes
        )
        embeddings: Tensor = features.pooler_output[0]
        return embeddings


class Mistral3(Pixtral):
    """Mistral3's projector merges neighbouring patches."""

    def encode(self, inputs: Any) -> Tensor:
        # `get_image_features` is not used: it fails on an image that gives only one embedding, and
        # it keeps every layer's hidden states, which is a gigabyte for a large image.
        model, sizes = self.network.model, inputs.image_sizes
        patches = model.vision_tower(inputs.pixel_values, sizes).last_hidden_state[0]
        embeddings: Tensor = model.multi_modal_projector(patches, sizes)
        return embeddings
