"""The pieces of a Llama-style decoder, shared by targets, drafters and the drafter's training."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eyrie.models.rotary import Rotation
from eyrie.models.spec import DecoderSpec, LayerSpec
from eyrie.models.weights import Weights

Norm = Callable[[Tensor], Tensor]


def unchanged(rows: Tensor) -> Tensor:
    """Stands where a model has no norm."""
    return rows


class Embedding:
    """The table stays in its stored precision; only the rows that are looked up are widened."""

    def __init__(self, weights: Weights, name: str, spec: DecoderSpec) -> None:
        table = weights.stored(f"{name}.weight", spec.vocab_size, spec.width)
        self._table = table.to(weights.placement.device)
        self._dtype = weights.placement.dtype

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._table.index_select(0, token_ids).to(self._dtype)


class RMSNorm:
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        self._scale = weights.vector(f"{name}.weight", width)
        self._width, self._eps = width, eps
        self._is_float32_on_cpu = self._scale.is_cpu and self._scale.dtype == torch.float32
        self._zero, self._floor = torch.tensor(0.0), torch.tensor(math.sqrt(width * eps))

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._is_float32_on_cpu:
            return torch.rms_norm(rows, (self._width,), self._scale, self._eps)
        # The same in four operators. On the CPU torch's own is a dozen, and each has a fixed cost.
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).hypot(self._floor)
        return torch.addcdiv(self._zero, rows * self._scale, length, value=self._width**0.5)


class DecoderLayer:
    """A layer is `project`, attention, `finish`. The caller attends, as it owns the keys."""

    def __init__(
        self, weights: Weights, decoder: DecoderSpec, number: int, input_width: int | None = None
    ) -> None:
        spec, width, eps = decoder.layers[number], decoder.width, decoder.norm_eps
        q, kv = decoder.num_heads * decoder.head_dim, decoder.num_kv_heads * decoder.head_dim
        weights = weights.under(f"layers.{number}")
        attention = weights.under("self_attn")
        self.input_norm: Norm = (
            RMSNorm(weights, "input_layernorm", width, eps) if spec.has_input_norm else unchanged
        )
        self._qkv = attention.linear(
            input_width or width,
            {"q_proj": q, "k_proj": kv, "v_proj": kv},
            spec.qkv_bias,
            order=_neighbours_apart(decoder) if spec.rotary.turns_neighbours else None,
        )
        self._head_norms = _load_head_norms(attention, decoder, spec)
        self._out = attention.linear(q, {"o_proj": width}, spec.out_bias)
        self._mlp_norm = RMSNorm(weights, "post_attention_layernorm", width, eps)
        self._mlp = spec.mlp.load(weights, width)
        self._qkv_split = [decoder.num_heads, decoder.num_kv_heads, decoder.num_kv_heads]
        self._head_split = [decoder.num_heads, 2 * decoder.num_kv_heads]
        self._half_head = decoder.head_dim // 2

    def project(self, normed: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads, d], and keys followed by values [tokens, 2 * kv heads, d]."""
        cos, sin = rotation
        heads = self._qkv(normed).view_as(cos)
        if self._head_norms:
            parts = zip(self._head_norms, heads.split_with_sizes(self._qkv_split, 1), strict=True)
            heads = torch.cat([norm(part) for norm, part in parts], 1)
        heads = torch.addcmul(heads * cos, heads.roll(self._half_head, -1), sin)
        queries, keys_values = heads.split_with_sizes(self._head_split, 1)
        return queries, keys_values

    def finish(self, attended: Tensor, residual: Tensor) -> Tensor:
        hidden = residual + self._out(attended)
        return hidden + self._mlp(self._mlp_norm(hidden))


def _load_head_norms(attention: Weights, decoder: DecoderSpec, spec: LayerSpec) -> list[Norm]:
    """For the queries, the keys and the values; or none."""
    size, eps = decoder.head_dim, decoder.norm_eps
    match spec.head_norm:
        case "learnt":
            return [*(RMSNorm(attention, f"{part}_norm", size, eps) for part in "qk"), unchanged]
        case "weightless":
            norm = partial(torch.rms_norm, normalized_shape=(size,), eps=eps)
            return [norm, norm, unchanged]
        case None:
            return []


def _neighbours_apart(decoder: DecoderSpec) -> Tensor:
    """An order of the fused projection's outputs that puts adjacent pairs half a head apart.

    Scores do not change when queries and keys are reordered alike, so one rotation serves all.
    """
    num_turned = decoder.num_heads + decoder.num_kv_heads
    outputs = torch.arange((num_turned + decoder.num_kv_heads) * decoder.head_dim)
    turned, values = outputs.tensor_split([num_turned * decoder.head_dim])
    return torch.cat([turned.view(num_turned, -1, 2).mT.flatten(), values])
