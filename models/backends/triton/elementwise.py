"""Kernels that treat each row alone: the norm, and the MLP's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


def rms_norm(rows: Tensor, scale: Tensor, eps: float) -> Tensor:
    return _launch_norm(rows, None, scale, eps)[1]


def add_and_norm(rows: Tensor, more: Tensor, scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    return _launch_norm(rows, more.contiguous(), scale, eps)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    count, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(count, width)
    grid = (count, triton.cdiv(width, _GATE_BLOCK))
    _gate[grid](gate_up.contiguous(), gated, WIDTH=width, BLOCK=_GATE_BLOCK)
    return gated


def _launch_norm(
    rows: Tensor, more: Tensor | None, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    count, width = rows.shape
    assert rows.stride(1) == 1
    normed = rows.new_empty(count, width)
    total = rows if more is None else torch.empty_like(normed)
    block = triton.next_power_of_2(width)
    _norm[(count,)](
        rows,
        more,
        scale,
        total,
        normed,
        rows.stride(0),
        eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
    )
    return total, normed


@triton.jit
def _norm(rows, more, scale, total, normed, stride, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, row * WIDTH + columns
    values = tl.load(rows + row * stride + columns, inside, 0.0).to(tl.float32)
    weights = tl.load(scale + columns, inside, 0.0).to(tl.float32)
    if more is not None:
        values += tl.load(more + places, inside, 0.0).to(tl.float32)
        tl.store(total + places, values, inside)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(normed + places, values * inverse * weights, inside)


@triton.jit
def _gate(gate_up, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(gated + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
