"""Idefics3 and SmolVLM: an image becomes square tiles of a fixed number of tokens, on a Llama."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eyrie.models.families import llama
from eyrie.models.multimodal import ImageLayout, ImageSettings, MultimodalModel, longest_grid_side
from eyrie.models.spec import DecoderSpec, TensorNames
from eyrie.models.tiles import batch_tiles


def describe(config: Any) -> DecoderSpec:
    names = TensorNames("model.text_model", is_tied=config.tie_word_embeddings)
    return replace(llama.describe(config.text_config), names=names)


class Idefics3(MultimodalModel):
    encoder_modules = ("model.vision_model", "model.connector")

    def low_detail_settings(self, settings: ImageSettings) -> ImageSettings:
        return settings | {"do_image_splitting": False}

    def page_side(self, aspect_ratio: float) -> int:
        return max(self.size_in(self.default_settings).values())

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        # One more tile shows the whole image.
        num_tiles = max_embeddings // self.processor.image_seq_len - 1
        if (side := longest_grid_side(num_tiles, aspect_ratio)) > 1:
            return self.limit_size(settings, side * self.config.vision_config.image_size)
        return self.low_detail_settings(settings)

    def get_layout(self, inputs: Any) -> ImageLayout:
        side = self.config.vision_config.image_size
        if inputs.pixel_values.shape[-2:] != (side, side):
            raise ValueError(f"max_image_size must be {side}, the size of the encoder's tiles")
        return super().get_layout(inputs)

    def encode(self, inputs: Any) -> Tensor:
        # The processor stretches every tile to the full square, so none has padding to mask.
        tower, connector = self.network.model.vision_model, self.network.model.connector
        patches = (tower(tiles).last_hidden_state for tiles in batch_tiles(inputs.pixel_values[0]))
        return torch.cat([connector(tiles).flatten(0, 1) for tiles in patches])
