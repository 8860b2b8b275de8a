"""Kernels that treat each token on its own: RMSNorm, the MLP's activation and the logits' cap."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def rms_norm(hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
    return _launch_norm(hidden, None, scale, eps)[1]


def add_and_norm(
    hidden: Tensor, addend: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The sum of the two tensors, and its RMSNorm."""
    return _launch_norm(hidden, addend.contiguous(), scale, eps)


def norm_and_add(
    residual: Tensor, hidden: Tensor, scale: Tensor, eps: float, factor: Tensor | None
) -> Tensor:
    """The residual plus the RMSNorm of `hidden`, times the factor."""
    return _launch_norm(hidden, None, scale, eps, residual.contiguous(), factor)[1]


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    return _launch_gate(gate_up, is_gelu=False)


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    return _launch_gate(gate_up, is_gelu=True)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    logits, (count, size) = logits.contiguous(), logits.shape
    _soft_cap[count, triton.cdiv(size, _BLOCK)](logits, float(cap), WIDTH=size, BLOCK=_BLOCK)
    return logits


def _launch_gate(gate_up: Tensor, is_gelu: bool) -> Tensor:
    count, size = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(count, size)
    grid = (count, triton.cdiv(size, _BLOCK))
    _gate[grid](gate_up.contiguous(), gated, IS_GELU=is_gelu, WIDTH=size, BLOCK=_BLOCK)
    return gated


def _launch_norm(
    hidden: Tensor,
    addend: Tensor | None,
    scale: Tensor,
    eps: float,
    residual: Tensor | None = None,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    count, size = hidden.shape
    assert hidden.stride(1) == 1
    normed = hidden.new_empty(count, size)
    total = hidden if addend is None else torch.empty_like(normed)
    block = triton.next_power_of_2(size)
    _norm[(count,)](
        hidden,
        addend,
        scale,
        residual,
        factor,
        total,
        normed,
        hidden.stride(0),
        eps,
        WIDTH=size,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
    )
    return total, normed


@triton.jit
def _norm(
    hidden,
    addend,
    scale,
    residual,
    factor,
    total,
    normed,
    stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`addend` is added before the norm, and `residual` after it."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, row * WIDTH + columns
    values = tl.load(hidden + row * stride + columns, inside, 0.0).to(tl.float32)
    weights = tl.load(scale + columns, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + offsets, inside, 0.0).to(tl.float32)
        tl.store(total + offsets, values, inside)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * inverse * weights
    if residual is not None:
        values += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    if factor is not None:
        values *= tl.load(factor).to(tl.float32)
    tl.store(normed + offsets, values, inside)


@triton.jit
def _gate(gate_up, gated, IS_GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    # GELU's tanh form, by way of (1 + tanh(u)) / 2 = sigmoid(2u).
    inner = (gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE if IS_GELU else gate
    tl.store(gated + row * WIDTH + columns, gate * tl.sigmoid(inner) * up, inside)


@triton.jit
def _soft_cap(logits, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, own = columns < WIDTH, logits + row * WIDTH + columns
    values = tl.load(own, inside, 0.0).to(tl.float32)
    tl.store(own, (2 * tl.sigmoid(2 * values / cap) - 1) * cap, inside)
