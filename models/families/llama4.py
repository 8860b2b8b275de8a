"""Llama 4: image tiles with separator tokens, on a decoder with experts.

Most layers have interleaved RoPE and chunked attention. Every fourth layer has no RoPE, has full
attention, and scales its queries by their position.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eyrie.models.families import llama
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.layers.moe import load_experts
from eyrie.models.loading.weights import Weights
from eyrie.models.media.decode import Pixels
from eyrie.models.multimodal import ImageLayout, ImageSettings, MultimodalModel
from eyrie.models.rope import QueryScaling, RopeSpec
from eyrie.models.spec import DecoderSpec, Mlp, TensorNames
from eyrie.models.tiles import batch_tiles


def describe(config: Any) -> DecoderSpec:
    spec = describe_text(config.text_config)
    names = TensorNames("language_model.model", "language_model.lm_head", spec.names.is_tied)
    return replace(spec, names=names)


def describe_text(config: Any) -> DecoderSpec:
    spec = llama.plain_decoder(config, "llama4_text").with_rope(is_interleaved=True)
    spec = spec.with_layers(mlp=DenseMlpSpec(config.intermediate_size_mlp, name="feed_forward"))
    spec = spec.with_attention(qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    if config.use_qk_norm:  # the norm comes after RoPE, so it cancels RoPE's scale
        spec = spec.with_attention(head_norm="weightless").with_rope(scale=1.0)
    scaling = QueryScaling(config.attn_scale, config.floor_scale, offset=1)
    no_rope = RopeSpec(
        (0.0,) * (spec.caches[0].heads.head_dim // 2),
        query_scaling=scaling if config.attn_temperature_tuning else None,
    )
    moe = MoeSpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    blocks = AttentionRange(block=config.attention_chunk_size)
    return (
        # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
        spec.with_attention(lambda n: not config.no_rope_layers[n], rope=no_rope, head_norm=None)
        .with_attention(
            lambda n: config.layer_types[n] == "chunked_attention", attention_range=blocks
        )
        .with_layers(lambda n: n in config.moe_layers, mlp=moe)
    )


@dataclass(frozen=True)
class MoeSpec:
    """A sigmoid of the router's score weights each expert's input.

    A shared expert takes all tokens.
    """

    num_experts: int
    top_k: int
    intermediate_size: int

    @property
    def active_size(self) -> int:
        return (self.top_k + 1) * self.intermediate_size

    @property
    def total_size(self) -> int:
        return (self.num_experts + 1) * self.intermediate_size

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        weights, size = layer.under("feed_forward"), self.intermediate_size
        router = weights.router(hidden_size, "router", self.num_experts)
        shared = DenseMlpSpec(size, name="shared_expert").load(weights, hidden_size)
        experts = load_experts(
            weights.under("experts"), self.num_experts, hidden_size, size, is_transposed=True
        )

        def forward(hidden: Tensor) -> Tensor:
            scores, expert_ids = router(hidden).topk(self.top_k)
            routed = experts(hidden[:, None] * scores.sigmoid()[..., None], expert_ids)
            return shared(hidden) + routed.sum(1)

        return forward


class Llama4(MultimodalModel):
    encoder_modules = ("vision_model", "multi_modal_projector")

    def low_detail_settings(self, settings: ImageSettings) -> ImageSettings:
        return settings | {"max_patches": 1}

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        tower = self.config.vision_config
        per_tile = (tower.image_size // tower.patch_size) ** 2 // self.processor.downsample_ratio
        num_tiles = max(1, max_embeddings // per_tile - 1)  # one more shows the whole image
        most = settings.get("max_patches") or self.processor.image_processor.max_patches
        return settings | {"max_patches": min(num_tiles, most)}

    def measure(self, pixels: Pixels, settings: ImageSettings) -> ImageLayout:
        """This processor chooses its tiles with tensors on the image's device, so it needs data."""
        return self.get_layout(self.preprocess(pixels, settings))

    def encode(self, inputs: Any) -> Tensor:
        features = map(self.network.get_image_features, batch_tiles(inputs.pixel_values))
        return torch.cat([tiles.pooler_output.flatten(0, 1) for tiles in features])
