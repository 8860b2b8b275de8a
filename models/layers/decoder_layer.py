"""The pieces of a Llama-style decoder, shared by targets, drafters and the drafter's training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from eyrie.models.backends import triton as kernels
from eyrie.models.backends.cpu import elementwise as native
from eyrie.models.backends.reference.rope import CosSin
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec, LayerSpec

if TYPE_CHECKING:
    from eyrie.models.kv_cache import AttentionMetadata

Norm = Callable[[Tensor], Tensor]


def unchanged(rows: Tensor) -> Tensor:
    """Stands where a model has no norm."""
    return rows


class Embedding:
    """The table stays in its stored precision; only the rows that are looked up are widened."""

    def __init__(self, weights: Weights, name: str, spec: DecoderSpec) -> None:
        table = weights.stored(f"{name}.weight", spec.vocab_size, spec.hidden_size)
        self._table = table.to(weights.device_config.device)
        self._dtype = weights.device_config.dtype

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._table.index_select(0, token_ids).to(self._dtype)


class RMSNorm:
    def __init__(self, weights: Weights, name: str | None, width: int, eps: float) -> None:
        """One without a name has no weights."""
        device_config, self.eps = weights.device_config, eps
        self.scale = (
            weights.vector(f"{name}.weight", width)
            if name
            else device_config.put(torch.ones(width))
        )
        self._fuse, self._is_native = device_config.fuse, device_config.is_native

    def __call__(self, rows: Tensor) -> Tensor:
        if self._fuse:
            return kernels.rms_norm(rows, self.scale, self.eps)
        if self._is_native:
            return native.rms_norm(rows, self.scale, self.eps)
        return torch.rms_norm(rows, self.scale.shape, self.scale, self.eps)

    def of_sum(self, rows: Tensor, more: Tensor) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        if self._fuse:
            return kernels.add_and_norm(rows, more, self.scale, self.eps)
        total = rows + more
        return total, self(total)


class QKV(NamedTuple):
    """A layer's projection of some tokens, with what is still to be done to it."""

    rows: Tensor  # [tokens, heads, d]: the queries, the keys and then the values
    num_queries: int
    norms: tuple[RMSNorm, RMSNorm] | None  # of each query head, and of each key head
    cos_sin: CosSin

    def turn(self) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads, d], and keys followed by values [tokens, 2 * kv heads, d]."""
        rows, num_queries, norms, (cos, sin) = self
        _, num_heads, head_dim = rows.shape
        num_keys = (num_heads - num_queries) // 2
        if norms:
            queries, keys, values = rows.split_with_sizes([num_queries, num_keys, num_keys], 1)
            rows = torch.cat([norms[0](queries), norms[1](keys), values], 1)
        rows = torch.addcmul(rows * cos, rows.roll(head_dim // 2, -1), sin)
        queries, keys_values = rows.split_with_sizes([num_queries, 2 * num_keys], 1)
        return queries, keys_values


class DecoderLayer:
    """A layer is `project`, attention, `finish`. Training attends in its own way."""

    def __init__(
        self, weights: Weights, decoder: DecoderSpec, number: int, input_width: int | None = None
    ) -> None:
        spec, width, eps = decoder.layers[number], decoder.hidden_size, decoder.norm_eps
        q, kv = decoder.num_heads * decoder.head_dim, decoder.num_kv_heads * decoder.head_dim
        weights = weights.under(f"layers.{number}")
        attention = weights.under("self_attn")
        self.input_norm: Norm = (
            RMSNorm(weights, "input_layernorm", width, eps) if spec.has_input_norm else unchanged
        )
        self.qkv = attention.linear(
            input_width or width,
            {"q_proj": q, "k_proj": kv, "v_proj": kv},
            spec.qkv_bias,
            order=_neighbours_apart(decoder) if spec.rotary.is_interleaved else None,
        )
        self.head_norms = _load_head_norms(attention, decoder, spec)
        self.out = attention.linear(q, {"o_proj": width}, spec.out_bias)
        self.mlp_norm = RMSNorm(weights, "post_attention_layernorm", width, eps)
        self.mlp = spec.mlp.load(weights, width)
        self.number, self._num_queries = number, decoder.num_heads

    def __call__(self, hidden: Tensor, cos_sin: CosSin, packing: "AttentionMetadata") -> Tensor:
        heads = self.project(self.input_norm(hidden), cos_sin)
        return self.finish(packing.attend(self.number, heads), hidden)

    def project(self, normed: Tensor, cos_sin: CosSin) -> QKV:
        rows = self.qkv(normed).view_as(cos_sin[0])
        return QKV(rows, self._num_queries, self.head_norms, cos_sin)

    def finish(self, attended: Tensor, residual: Tensor) -> Tensor:
        hidden, normed = self.mlp_norm.of_sum(residual, self.out(attended))
        return hidden + self.mlp(normed)


def _load_head_norms(
    attention: Weights, decoder: DecoderSpec, spec: LayerSpec
) -> tuple[RMSNorm, RMSNorm] | None:
    if spec.head_norm is None:
        return None
    query, key = (
        RMSNorm(attention, name, decoder.head_dim, decoder.norm_eps)
        for name in (("q_norm", "k_norm") if spec.head_norm == "learnt" else (None, None))
    )
    return query, key


def _neighbours_apart(decoder: DecoderSpec) -> Tensor:
    """An order of the fused projection's outputs that puts adjacent pairs half a head apart.

    Scores do not change when queries and keys are reordered alike, so one rotation serves all.
    """
    num_turned = decoder.num_heads + decoder.num_kv_heads
    outputs = torch.arange((num_turned + decoder.num_kv_heads) * decoder.head_dim)
    turned, values = outputs.tensor_split([num_turned * decoder.head_dim])
    return torch.cat([turned.view(num_turned, -1, 2).mT.flatten(), values])
