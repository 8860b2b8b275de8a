"""Kernels that treat each token on its own: RMSNorm, and the MLP's activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


def rms_norm(hidden: Tensor, scale: Tensor, eps: float) -> Tensor:
    return _launch_norm(hidden, None, scale, eps)[1]


def add_and_norm(
    hidden: Tensor, addend: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The sum of the two tensors, and its RMSNorm."""
    return _launch_norm(hidden, addend.contiguous(), scale, eps)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    count, size = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(count, size)
    grid = (count, triton.cdiv(size, _GATE_BLOCK))
    _silu_and_mul[grid](gate_up.contiguous(), gated, WIDTH=size, BLOCK=_GATE_BLOCK)
    return gated


def _launch_norm(
    hidden: Tensor, addend: Tensor | None, scale: Tensor, eps: float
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
    hidden, addend, scale, total, normed, stride, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, row * WIDTH + columns
    values = tl.load(hidden + row * stride + columns, inside, 0.0).to(tl.float32)
    weights = tl.load(scale + columns, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + offsets, inside, 0.0).to(tl.float32)
        tl.store(total + offsets, values, inside)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(normed + offsets, values * inverse * weights, inside)


@triton.jit
def _silu_and_mul(gate_up, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(gated + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
