"""Inkling: relative positions in place of RoPE, short convolutions, and a sigmoid router.

An image gives one embedding for each patch, at its own resolution. The audio tower is not loaded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.attention import AttentionInputs, ForwardContext
from eyrie.models.backends.interface import Experts
from eyrie.models.errors import CheckpointError
from eyrie.models.kv_cache import AttentionRange, ConvShape, HeadShape, KVCacheSpec
from eyrie.models.layers.convolution import ResidualConvolution
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.mlp import DenseMlpSpec
from eyrie.models.layers.moe import load_experts, load_stack
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.media.decode import Pixels
from eyrie.models.multimodal import (
    ImageLayout,
    ImageSettings,
    MultimodalModel,
    longest_grid_side,
)
from eyrie.models.quantization.matrix import concatenate
from eyrie.models.rope import Axis
from eyrie.models.spec import DecoderSpec, LayerSpec, Mlp, MlpSpec, MtpSpec, TensorNames

# The published names become transformers'. A `w13` keeps its own, since its rows differ too.
_RENAMES = (
    (r"^model\.llm\.embed\.", "model.llm.embed_tokens."),
    (r"^model\.llm\.embed_norm\.", "model.llm.embed_tokens.embed_norm."),
    (r"^model\.llm\.unembed\.", "lm_head."),
    (r"^model\.llm\.", "model.language_model."),
    (r"^model\.visual\.layers\.linear_(\d+)", r"model.vision_tower.encoder_layers.\1.projection"),
    (r"^model\.visual\.layers\.norm_(\d+)", r"model.vision_tower.encoder_layers.\1.layer_norm"),
    (r"^model\.visual\.", "model.vision_tower."),
    (r"\.transformer_block\.", "."),
    (r"\.attn\.w([qkvro])_[duv]{2}\.", r".attn.\1_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"_sconv\.weight", "_sconv.conv1d.weight"),
    (r"\.gate\.bias", ".gate.e_score_correction_bias"),
    (r"\.shared_w", ".w"),
    (r"\.w2_(md|weight)", ".down_proj"),
    (r"\.scale$", "_weight_scale"),
    (r"\.scale2$", "_weight_scale_2"),
)
# The published configs spell these out, and transformers supports no other values.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "gate_activation": "sigmoid",
    "final_logit_softcapping": None,
    **dict.fromkeys(("q_bias", "o_bias"), False),
    **dict.fromkeys(("use_embed_norm", "use_sconv", "use_gate_bias", "use_global_scale"), True),
    **dict.fromkeys(("norm_after_topk", "shared_expert_sink"), True),
}
_LONGEST_EDGE = "longest_edge"  # an image setting of ours: the processor has no limit on size
_FACTOR = "rescale_image_frac"
_DEFAULT_LONGEST_EDGE = 4096  # which leaves a 12-megapixel photo as it is
_PATCHES_AT_ONCE = 512


def describe(config: Any) -> DecoderSpec:
    names = TensorNames("model.language_model", renames=_RENAMES)
    return replace(describe_text(config.text_config), names=names)


def describe_text(config: Any) -> DecoderSpec:
    for name, value in _FIXED_OPTIONS.items():
        if (given := getattr(config, name, value)) != value:
            raise CheckpointError(f"{name} is {given!r}, but only {value!r} is supported")
    if (window := config.sliding_window_size) < config.conv_kernel_size:
        raise CheckpointError(f"its window of {window} tokens is shorter than its convolutions")

    def layers(kinds: list[str], mlp_kinds: list[str]) -> tuple[LayerSpec, ...]:
        return tuple(
            LayerSpec(
                _attention_spec(config, kind), _mlp_spec(config, mlp), layer_class=InklingLayer
            )
            for kind, mlp in zip(kinds, mlp_kinds, strict=True)
        )

    mtp = None
    if config.num_mtp_layers:
        modules = layers(config.mtp_layer_types, config.mtp_mlp_layer_types)
        options = config.chain_hidden_post_norm, config.mtp_hidden_states_first
        mtp = MtpSpec(modules, "model.mtp", *options)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        layers=layers(config.layer_types, config.mlp_layer_types),
        names=TensorNames(renames=(*_RENAMES, (r"^model\.language_model\.", "model."))),
        has_embedding_norm=True,
        logit_scale=1 / config.logits_mup_width_multiplier,
        unpadded_vocab_size=config.unpadded_vocab_size,
        mtp=mtp,
    )


def _attention_spec(config: Any, kind: str) -> "RelativeAttentionSpec":
    if kind not in ("hybrid", "hybrid_sliding"):
        raise CheckpointError(f"layers of type {kind!r} are not supported")
    prefix, window = ("", None) if kind == "hybrid" else ("swa_", config.sliding_window_size)
    sizes = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads = HeadShape(*(getattr(config, prefix + name) for name in sizes))
    num_channels = 2 * heads.num_kv_heads * heads.head_dim + 2 * config.hidden_size
    conv = ConvShape(num_channels, config.conv_kernel_size, channels_per_kv_head=2 * heads.head_dim)
    floor = None if window else config.log_scaling_n_floor
    return RelativeAttentionSpec(
        KVCacheSpec(heads, AttentionRange(window), conv=conv),
        config.d_rel,
        window or config.rel_extent,
        LogScaling(config.log_scaling_alpha, floor) if floor else None,
    )


def _mlp_spec(config: Any, kind: str) -> MlpSpec:
    if kind != "sparse":
        return ScaledMlpSpec(config.intermediate_size)
    counts = config.n_routed_experts, config.n_shared_experts, config.num_experts_per_tok
    return MoeSpec(*counts, config.moe_intermediate_size, config.route_scale)


class InklingLayer(DecoderLayer):
    """The attention's and the MLP's outputs each pass through a convolution."""

    def __init__(self, weights: Weights, decoder: DecoderSpec, number: int) -> None:
        super().__init__(weights, decoder, number)
        layer, size = weights.under(f"layers.{number}"), decoder.hidden_size
        kernel_size = decoder.caches[number].conv.kernel_size
        self._attention_conv, self._mlp_conv = (
            ResidualConvolution(layer, {f"{name}_sconv.conv1d": size}, kernel_size, number, first)
            for name, first in (("attn", 0), ("mlp", size))
        )

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        mixed = self._sharding.sum(self.mixer.out(self.mixer.mix(self.input_norm(hidden), context)))
        hidden, normed = self._mlp_norm.add_and_norm(hidden, self._attention_conv(mixed, context))
        return hidden + self._mlp_conv(self._sharding.sum(self._mlp(normed)), context)


class LogScaling(NamedTuple):
    """Multiplies the scores at position p by 1 + rate * log(max(1, (p + 1) / floor))."""

    rate: float
    floor: int

    def at(self, positions: Tensor) -> Tensor:
        lengths = positions[:, Axis.INDEX, None, None] + 1
        return 1 + self.rate * (lengths / self.floor).clamp(min=1).log()


@dataclass(frozen=True)
class RelativeAttentionSpec:
    """Each query head also mixes `relative_dim` learnt profiles of a bias over distance."""

    cache: KVCacheSpec
    relative_dim: int
    extent: int  # keys this far back or more get no bias
    log_scaling: LogScaling | None

    def num_weights(self, hidden_size: int) -> int:
        heads = self.cache.heads
        size = (heads.num_qkv_heads + heads.num_heads) * heads.head_dim
        return hidden_size * (size + heads.num_heads * self.relative_dim)

    def load(
        self, layer: Weights, decoder: DecoderSpec, number: int, input_size: int
    ) -> "RelativeAttention":
        return RelativeAttention(layer.under("self_attn"), self, decoder, number)


class RelativeAttention:
    def __init__(
        self, weights: Weights, spec: RelativeAttentionSpec, decoder: DecoderSpec, number: int
    ) -> None:
        (num_heads, num_kv_heads, head_dim), hidden_size = spec.cache.heads, decoder.hidden_size
        heads, kv = (
            weights.sharding.heads(num_heads),
            weights.sharding.heads(num_kv_heads, head_dim),
        )
        q, r = heads.times(head_dim), heads.times(spec.relative_dim)
        self._num_heads, self._sizes = heads.size, [q.size, 2 * kv.size, r.size]
        self._qkvr = weights.linear(
            hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv, "r_proj": r}
        )
        convolved = {"k_sconv.conv1d": kv, "v_sconv.conv1d": kv}
        self._kv_conv = ResidualConvolution(
            weights, convolved, spec.cache.conv.kernel_size, number, first_channel=2 * hidden_size
        )
        self._query_norm = RMSNorm(weights, "q_norm", head_dim, decoder.norm_eps)
        self._key_norm = RMSNorm(weights, "k_norm", head_dim, decoder.norm_eps)
        profiles = weights.stored("rel_logits_proj.proj", spec.relative_dim, spec.extent)
        self._bias = weights.backend.make_linear(profiles.T, None)
        self.out = weights.linear(q, {"o_proj": hidden_size})
        self._spec, self._number = spec, number

    def mix(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        metadata = context.metadata[self._number]
        num_heads, head_dim = self._num_heads, self._spec.cache.heads.head_dim
        queries, keys_values, relative = self._qkvr(hidden).split_with_sizes(self._sizes, 1)
        keys, values = self._kv_conv(keys_values, context).unflatten(1, (-1, head_dim)).chunk(2, 1)
        queries = self._query_norm(queries.reshape(-1, head_dim)).view(-1, num_heads, head_dim)
        keys = self._key_norm(keys.flatten(0, 1)).view(values.shape)
        bias = self._bias(relative.unflatten(1, (num_heads, -1)))
        if self._spec.log_scaling:
            factors = self._spec.log_scaling.at(metadata.positions)
            queries, bias = queries.mul_(factors), bias.mul_(factors)
        inputs = AttentionInputs(queries, keys, values, 1 / head_dim, bias)
        return metadata.store_and_attend(self._number, inputs)


@dataclass(frozen=True)
class ScaledMlpSpec(DenseMlpSpec):
    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        weights, own = layer.under(self.name), layer.sharding.features(self.active_size)
        if "w13_dn.weight" in weights:
            order = _gates_first(own.size)
            gate_up = weights.linear(hidden_size, {"w13_dn": own.times(2)}, order=order)
        else:
            gate_up = weights.linear(hidden_size, {"gate_proj": own, "up_proj": own})
        down, scale = (
            weights.linear(own, {"down_proj": hidden_size}),
            weights.vector("global_scale", 1),
        )
        silu_and_mul = weights.backend.silu_and_mul
        return lambda hidden: down(silu_and_mul(gate_up(hidden))) * scale


@dataclass(frozen=True)
class MoeSpec:
    """A bias takes part in choosing the experts, but not in weighting them.

    The weights are the sigmoids of the chosen and the shared experts, normalised together.
    """

    num_routed: int
    num_shared: int
    top_k: int
    intermediate_size: int
    route_scale: float

    @property
    def active_size(self) -> int:
        return (self.top_k + self.num_shared) * self.intermediate_size

    @property
    def total_size(self) -> int:
        return (self.num_routed + self.num_shared) * self.intermediate_size

    def load(self, layer: Weights, hidden_size: int) -> Mlp:
        weights, counts = layer.under("mlp"), [self.num_routed, self.num_shared]
        router = weights.float32_router(hidden_size, "gate", sum(counts))
        bias = weights.float32("gate.e_score_correction_bias", self.num_routed)
        scale = self.route_scale * weights.float32("gate.global_scale", 1)
        routed, shared = (
            _load_experts(weights.under(name), count, hidden_size, self.intermediate_size)
            for name, count in zip(("experts", "shared_experts"), counts, strict=True)
        )
        shared_ids = weights.device_config.indices(range(self.num_shared))

        def run(experts: Experts, hidden: Tensor, expert_ids: Tensor) -> Tensor:
            return experts(hidden[:, None].expand(*expert_ids.shape, -1), expert_ids)

        def forward(hidden: Tensor) -> Tensor:
            logits, shared_logits = router(hidden).split_with_sizes(counts, 1)
            chosen = (logits.sigmoid() + bias).topk(self.top_k).indices
            logits = torch.cat([logits.gather(1, chosen), shared_logits], 1)
            routing_weights = (F.logsigmoid(logits).softmax(1) * scale).to(hidden.dtype)
            always = shared_ids.expand(len(hidden), -1)
            outputs = torch.cat([run(routed, hidden, chosen), run(shared, hidden, always)], 1)
            return (outputs * routing_weights[..., None]).sum(1)

        return forward


def _gates_first(size: int) -> Tensor:
    """The rows of a `w13` alternate between the gate and the up projection."""
    return torch.arange(2 * size).view(size, 2).T.flatten()


def _load_experts(weights: Weights, count: int, hidden_size: int, size: int) -> Experts:
    own = weights.sharding.features(size)
    if "w13_weight" in weights:
        stack = load_stack(weights, "w13_weight", (count, own.times(2), hidden_size))
        gate_up = (matrix[_gates_first(own.size)] for matrix in stack)
    elif "gate_proj" in weights:
        halves = (
            load_stack(weights, f"{x}_proj", (count, own, hidden_size)) for x in ("gate", "up")
        )
        gate_up = (concatenate(pair) for pair in zip(*halves, strict=True))
    else:
        return load_experts(weights, count, hidden_size, size)
    down = load_stack(weights, "down_proj", (count, hidden_size, own))
    pairs = zip(gate_up, down, strict=True)
    return weights.linear_method.build_experts(pairs, count, weights.backend)


class Inkling(MultimodalModel):
    encoder_modules = ("model.vision_tower",)

    @staticmethod
    def has_tower(config: Mapping[str, Any]) -> bool:
        return bool(config.get("vision_config"))

    @property
    def default_settings(self) -> ImageSettings:
        settings = {_LONGEST_EDGE: _DEFAULT_LONGEST_EDGE} | super().default_settings
        if "size" in settings:
            raise ValueError(f"size is that of a patch; limit an image with {_LONGEST_EDGE}")
        if type(edge := settings[_LONGEST_EDGE]) is not int or edge < 1:
            raise ValueError(f"{_LONGEST_EDGE} is {edge!r}, not a positive number of pixels")
        return settings

    def limit_embeddings(
        self, settings: ImageSettings, max_embeddings: int, aspect_ratio: float
    ) -> ImageSettings:
        # A width that is a multiple of the patch size gets one more column, which is all padding.
        patch_size = self.config.vision_config.patch_size
        num_whole = longest_grid_side(max_embeddings, aspect_ratio) - 1
        edge = max(num_whole * patch_size, patch_size - 1)
        return settings | {_LONGEST_EDGE: min(edge, settings[_LONGEST_EDGE])}

    def preprocess(self, pixels: Pixels, settings: ImageSettings) -> Any:
        return super().preprocess(pixels, self._for_processor(pixels, settings))

    def measure(self, pixels: Pixels, settings: ImageSettings) -> ImageLayout:
        images, own = self.processor.image_processor, self._for_processor(pixels, settings)
        count = images.get_number_of_image_patches(*pixels.shape[1:], own)
        return ImageLayout((self.marker_id,) * count, tuple(range(count)))

    def encode(self, inputs: Any) -> Tensor:
        """Patches do not see each other, so a large image is encoded a part at a time."""
        tower, embeddings = self.network.model.vision_tower, []
        for hidden in inputs.pixel_values.split(_PATCHES_AT_ONCE):
            for layer in tower.encoder_layers:
                hidden = layer(hidden)
            embeddings.append(tower.final_norm(hidden).flatten(1))
        return torch.cat(embeddings)

    def _for_processor(self, pixels: Pixels, settings: ImageSettings) -> ImageSettings:
        """Spell the longest edge as a factor, which leaves a thin image at least one pixel."""
        settings, (shorter, longer) = dict(settings), sorted(pixels.shape[1:])
        usual = settings.get(_FACTOR, getattr(self.processor.image_processor, _FACTOR)) or 1.0
        settings[_FACTOR] = min(usual, max(settings.pop(_LONGEST_EDGE) / longer, 1 / shorter))
        return settings
