"""Gemma 4: sliding and full layers with heads of two widths, and images within a token budget.

E2B and E4B have per-layer inputs, and their later layers read the KV of two earlier ones. In 31B
and 26B-A4B, an image's tokens see each other both ways. The audio tower is not loaded.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from eyrie.models.errors import CheckpointError
from eyrie.models.families.gemma4_layers import Gemma4AttentionSpec, Gemma4Layer, Gemma4MlpSpec
from eyrie.models.kv_cache import AttentionRange, HeadShape, KVCacheSpec
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import ImageSettings, MultimodalModel, longer_side
from eyrie.models.rope import RopeSpec
from eyrie.models.spec import DecoderSpec, LayerSpec, PerLayerInputSpec, TensorNames

SLIDING, FULL = "sliding_attention", "full_attention"
END_OF_TURN = "<turn|>"  # `text_config` names only `<eos>`, and a text-only copy inherits that
_ROPE_TYPES = ("default", "linear", "proportional")
_EXPERTS_NAME = (r"\.moe\.(experts\.)?", ".experts.")  # as some quantised checkpoints have it
_BUDGET = "max_soft_tokens"
_BUDGETS = (70, 140, 280, 560, 1120)  # the processor takes no others


def describe(config: Any) -> DecoderSpec:
    is_tied = config.tie_word_embeddings
    names = TensorNames("model.language_model", is_tied=is_tied, renames=(_EXPERTS_NAME,))
    return replace(describe_text(config.text_config), names=names)


def describe_text(config: Any) -> DecoderSpec:
    modes = zip(config.layer_types, config.kv_sharing_modes, strict=True)
    sources = {kind: number for number, (kind, mode) in enumerate(modes) if mode == "store"}
    if not sources:
        raise CheckpointError("every layer reads the KV of another, so it can only be a drafter")
    return describe_reading(config, sources)


def describe_reading(config: Any, sources: Mapping[str, int]) -> DecoderSpec:
    """`sources` has, for each type of layer, the layer whose KV the shared ones read."""
    _refuse_unsupported(config)
    ropes = _read_ropes(config)
    layers = (
        LayerSpec(
            _attention_spec(
                config, number, ropes[kind], sources[kind] if mode == "reuse" else None
            ),
            _mlp_spec(config, is_shared=mode == "reuse"),
            layer_class=Gemma4Layer,
        )
        for number, (kind, mode) in enumerate(
            zip(config.layer_types, config.kv_sharing_modes, strict=True)
        )
    )
    per_layer_inputs = None
    if size := config.hidden_size_per_layer_input:
        num_rows, pad_id = config.vocab_size_per_layer_input, config.pad_token_id or 0
        per_layer_inputs = PerLayerInputSpec(size, num_rows, image_token_id=pad_id)
    renames = (r"^model\.language_model\.", "model."), _EXPERTS_NAME
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        layers=tuple(layers),
        names=TensorNames(is_tied=config.tie_word_embeddings, renames=renames),
        embedding_scale=config.hidden_size**0.5,
        per_layer_inputs=per_layer_inputs,
        bos_token_id=config.bos_token_id,
        logit_cap=config.final_logit_softcapping,
    )


def _refuse_unsupported(config: Any) -> None:
    if (name := config.hidden_activation) != "gelu_pytorch_tanh":
        raise CheckpointError(f"activation {name!r} is not supported, only 'gelu_pytorch_tanh'")
    if config.use_bidirectional_attention == "all":
        raise CheckpointError("use_bidirectional_attention is 'all', so it cannot generate text")
    if unknown := set(config.layer_types) - {SLIDING, FULL}:
        raise CheckpointError(f"layers of type {min(unknown)!r} are not supported")
    if config.sliding_window < 1:
        raise CheckpointError(f"sliding_window is {config.sliding_window}")
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        raise CheckpointError(
            f"vocab_size_per_layer_input is {config.vocab_size_per_layer_input}, "
            f"but the vocabulary has {config.vocab_size} tokens"
        )
    if config.enable_moe_block and not 0 < (config.top_k_experts or 0) <= (config.num_experts or 0):
        raise CheckpointError(
            f"it cannot choose {config.top_k_experts} of {config.num_experts} experts"
        )


def _read_ropes(config: Any) -> dict[str, RopeSpec]:
    """A proportional RoPE has a frequency of zero for each pair that it does not rotate."""
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding

    for kind in config.layer_types:
        if (name := config.rope_parameters[kind]["rope_type"]) not in _ROPE_TYPES:
            supported = ", ".join(_ROPE_TYPES)
            raise CheckpointError(f"rotary scaling {name!r} is not supported, only {supported}")
    rotary = Gemma4TextRotaryEmbedding(config)
    return {
        kind: RopeSpec(tuple(rotary.get_buffer(f"{kind}_inv_freq").tolist()))
        for kind in set(config.layer_types)
    }


def _attention_spec(
    config: Any, number: int, rope: RopeSpec, source: int | None
) -> Gemma4AttentionSpec:
    own, is_sliding = config.per_layer_config[number], config.layer_types[number] == SLIDING
    heads = HeadShape(config.num_attention_heads, own.num_key_value_heads, own.head_dim)
    if min(heads) < 1 or heads.num_heads % heads.num_kv_heads:
        raise CheckpointError(f"{heads.num_heads} heads cannot share {heads.num_kv_heads} KV heads")
    cache = KVCacheSpec(
        heads,
        AttentionRange(config.sliding_window if is_sliding else None),
        is_bidirectional=is_sliding and config.use_bidirectional_attention == "vision",
        source=source,
    )
    has_v_proj = is_sliding or not config.attention_k_eq_v
    return Gemma4AttentionSpec(cache, rope, config.attention_bias, has_v_proj)


def _mlp_spec(config: Any, is_shared: bool) -> Gemma4MlpSpec:
    size = config.intermediate_size * (2 if is_shared and config.use_double_wide_mlp else 1)
    experts = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    return Gemma4MlpSpec(size, config.rms_norm_eps, *experts if config.enable_moe_block else ())


class Gemma4(MultimodalModel):
    encoder_modules = ("model.vision_tower", "model.embed_vision")
    max_bidirectional_tokens = _BUDGETS[-1]

    @staticmethod
    def has_tower(config: Mapping[str, Any]) -> bool:
        return config.get("vision_config") is not None

    @property
    def default_settings(self) -> ImageSettings:
        settings, tower = super().default_settings, self.config.vision_config
        fixed = {name: getattr(tower, name) for name in ("patch_size", "pooling_kernel_size")}
        for name, value in (fixed | {"do_resize": True}).items():
            if settings.get(name, getattr(self.processor.image_processor, name)) != value:
                raise ValueError(f"{name} must be {value}; size an image with {_BUDGET}")
        return settings

    def low_detail_settings(self, settings: ImageSettings) -> ImageSettings:
        return settings | {_BUDGET: _BUDGETS[0]}

    def page_side(self, aspect_ratio: float) -> int:
        tower, images = self.config.vision_config, self.processor.image_processor
        budget = self.image_settings.get(_BUDGET, images.max_soft_tokens)
        return longer_side(
            budget * (tower.patch_size * tower.pooling_kernel_size) ** 2, aspect_ratio
        )

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        limit = min(
            max_embeddings, settings.get(_BUDGET, self.processor.image_processor.max_soft_tokens)
        )
        return settings | {_BUDGET: max((n for n in _BUDGETS if n <= limit), default=_BUDGETS[0])}

    def load_encoder(self, weights: Weights) -> None:
        super().load_encoder(weights)
        if self.config.vision_config.standardize:  # the bias is near the limit of float16
            tower, stored = self.network.model.vision_tower, weights.under("model.vision_tower")
            for name in "std_bias", "std_scale":
                setattr(tower, name, stored.float32(name, self.config.vision_config.hidden_size))

    def encode(self, inputs: Any) -> Tensor:
        """The processor pads the patches to the budget. Without that padding, no mask is needed."""
        tower, config = self.network.model.vision_tower, self.config.vision_config
        count = int((inputs.image_position_ids[0, :, 0] >= 0).sum())
        patches, positions = inputs.pixel_values[:, :count], inputs.image_position_ids[:, :count]
        is_padding, embedder = positions[..., 0] < 0, tower.patch_embedder
        hidden = embedder.input_proj(2 * patches - 1)
        hidden = hidden + embedder._position_embeddings(positions, is_padding)
        hidden = tower.encoder(hidden, None, positions).last_hidden_state
        num_embeddings = count // config.pooling_kernel_size**2
        pooled = tower.pooler(hidden, positions, is_padding, num_embeddings)[0][0]  # in float32
        if config.standardize:
            pooled = (pooled - tower.std_bias) * tower.std_scale
        projector = self.network.model.embed_vision
        normed = projector.embedding_pre_projection_norm(pooled)
        embeddings: Tensor = projector.embedding_projection(normed.to(hidden.dtype))
        return embeddings
