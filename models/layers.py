"""The pieces of a Llama-style decoder, shared by targets, drafters and the drafter's training."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.placement import Placement
from eyrie.models.spec import DecoderSpec
from eyrie.models.weights import Weights

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, q + k + v heads, d]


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


class Rotary:
    """Angles are computed for each batch, so there is no table for a position to outgrow."""

    def __init__(self, spec: DecoderSpec, placement: Placement) -> None:
        self._placement = placement
        half = torch.tensor(spec.rotary_frequencies, device=placement.device)
        self._frequencies = torch.cat([-half, half])  # the sign of a rotation's first half
        # Value heads are turned by no angle, so that one product rotates the fused projection.
        heads = torch.arange(spec.num_heads + 2 * spec.num_kv_heads, device=placement.device)
        self._is_turned = (heads < spec.num_heads + spec.num_kv_heads)[:, None]
        self._scale = spec.rotary_scale

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos = torch.where(self._is_turned, angles.cos() * self._scale, 1.0)
        sin = torch.where(self._is_turned, angles.sin() * self._scale, 0.0)
        return self._placement.put(cos), self._placement.put(sin)


class DecoderLayer:
    """A layer is `project`, attention, `finish`. The caller attends, as it owns the keys."""

    def __init__(self, weights: Weights, spec: DecoderSpec, input_width: int | None = None) -> None:
        width, eps = spec.width, spec.norm_eps
        q, kv = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self.input_norm = RMSNorm(weights, "input_layernorm", width, eps)
        self._qkv = attention.linear(
            input_width or width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, spec.attention_bias
        )
        self._out = attention.linear(q, {"o_proj": width}, spec.attention_bias)
        self._mlp_norm = RMSNorm(weights, "post_attention_layernorm", width, eps)
        self._gate_up = mlp.linear(
            width, {"gate_proj": spec.mlp_width, "up_proj": spec.mlp_width}, spec.mlp_bias
        )
        self._down = mlp.linear(spec.mlp_width, {"down_proj": width}, spec.mlp_bias)
        self._head_split = [spec.num_heads, 2 * spec.num_kv_heads]
        self._half_head = spec.head_dim // 2

    def project(self, normed: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Queries [tokens, heads, d], and keys followed by values [tokens, 2 * kv heads, d]."""
        cos, sin = rotation
        heads = self._qkv(normed).view_as(cos)
        heads = torch.addcmul(heads * cos, heads.roll(self._half_head, -1), sin)
        queries, keys_values = heads.split_with_sizes(self._head_split, 1)
        return queries, keys_values

    def finish(self, attended: Tensor, residual: Tensor) -> Tensor:
        hidden = residual + self._out(attended)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        return hidden + self._down(F.silu(gate) * up)
