"""Idefics3 (SmolVLM): an image becomes square tiles, each a fixed run of rows, on a Llama."""

from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from eyrie.models.families import llama
from eyrie.models.multimodal import ImageLayout, MultimodalModel
from eyrie.models.spec import DecoderSpec, TensorNames
from eyrie.models.weights import Weights


def describe(config: Any) -> DecoderSpec:
    names = TensorNames("model.text_model", is_tied=config.tie_word_embeddings)
    return llama.describe(config.text_config, names)


class Idefics3(MultimodalModel):
    @cached_property
    def marker_id(self) -> int:
        return int(self.processor.image_token_id)

    def lay_out(self, image: Image) -> ImageLayout:
        inputs, side = self._preprocess(image), self.config.vision_config.image_size
        if inputs.pixel_values.shape[-2:] != (side, side):
            raise ValueError(f"max_image_size must be {side}, the size of the encoder's tiles")
        token_ids = tuple(inputs.input_ids[0].tolist())
        offsets = tuple(at for at, token_id in enumerate(token_ids) if token_id == self.marker_id)
        return ImageLayout(token_ids, offsets)

    def load_encoder(self, weights: Weights) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as library

        with torch.device("meta"):
            self._tower = library.Idefics3VisionTransformer._from_config(self.config.vision_config)
            self._connector = library.Idefics3Connector(self.config)
        weights.under("model.vision_model").fill(self._tower)
        weights.under("model.connector").fill(self._connector)
        self._placement = weights.placement

    def encode(self, image: Image) -> Tensor:
        # The processor stretches every tile to the full square, so none has padding to mask.
        # One tile at a time keeps the memory of a large image to that of a small one.
        tiles = self._placement.put(self._preprocess(image).pixel_values[0])
        patches = (self._tower(tile[None]).last_hidden_state for tile in tiles)
        return torch.cat([self._connector(tile)[0] for tile in patches])

    def _preprocess(self, image: Image) -> Any:
        return self.processor(
            text=self.processor.image_token,
            images=[image],
            add_special_tokens=False,
            return_tensors="pt",
            images_kwargs=dict(self.image_settings),
        )
