"""Grouped matmuls, in which each row has its own expert's matrix. The host never reads the routing.

One kernel lists each expert's rows. In the other, a program multiplies one tile, which is a few
rows of one list, by some columns of that expert's matrix. An unused expert is not read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.backends.triton.kernels.matmul import load_weights, matrix_arguments
from eyrie.models.quantization.matrix import Matrix

_GROUP_BLOCK = 1024


class Groups(NamedTuple):
    sorted_rows: Tensor  # [experts, tokens * k]: each expert's rows, and then unwritten memory
    counts: Tensor  # [experts]


def group_by_expert(
    expert_ids: Tensor, num_experts: int, num_tokens: Tensor | None = None
) -> Groups:
    """`expert_ids` is [tokens, k]. Tokens from `num_tokens` on join no group, and get no result."""
    num_rows = expert_ids.numel()
    sorted_rows = expert_ids.new_empty(num_experts, num_rows, dtype=torch.int32)
    counts = sorted_rows.new_empty(num_experts)
    _group[(num_experts,)](
        expert_ids.contiguous(),
        num_tokens,
        sorted_rows,
        counts,
        num_rows,
        CHOSEN=expert_ids.shape[1],
        BLOCK=_GROUP_BLOCK,
    )
    return Groups(sorted_rows, counts)


def grouped_matmul(rows: Tensor, stack: Matrix, groups: Groups) -> Tensor:
    """Multiply `rows` [tokens, k, in] by their experts' matrices [experts, out, in]."""
    num_tokens, top_k, in_features = rows.shape
    num_experts, out_features = len(groups.counts), stack.shape[-2]
    assert rows.stride(2) == 1
    num_rows = num_tokens * top_k
    tile_rows = min(max(triton.next_power_of_2(triton.cdiv(num_rows, num_experts)), 16), 64)
    # With few rows the kernel is bound by reading weights, so use many programs and long reads.
    columns, depth_bytes = (64, 256) if tile_rows < 64 else (128, 128)
    # Enough tiles for any routing: at worst, every used expert's last tile has one row.
    num_tiles = (num_rows + min(num_experts, num_rows) * (tile_rows - 1)) // tile_rows
    outputs = rows.new_empty(num_tokens, top_k, out_features)
    _grouped_matmul[num_tiles, triton.cdiv(out_features, columns)](
        rows,
        *groups,
        outputs,
        num_rows,
        *rows.stride()[:2],
        **matrix_arguments(stack),
        CHOSEN=top_k,
        EXPERTS=num_experts,
        EXPERT_BLOCK=triton.next_power_of_2(num_experts),
        OUT=out_features,
        IN=in_features,
        ROWS=tile_rows,
        COLUMNS=columns,
        DEPTH=depth_bytes // rows.itemsize,
        num_stages=4 if isinstance(stack, Tensor) else 2,  # each stage buffers the scales too
    )
    return outputs


@triton.jit(do_not_specialize=["num_rows"])
def _group(
    expert_ids, num_tokens, sorted_rows, counts, num_rows, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
):
    expert, count = tl.program_id(0).to(tl.int64), 0
    stop = num_rows if num_tokens is None else tl.minimum(tl.load(num_tokens) * CHOSEN, num_rows)
    for first_row in range(0, stop, BLOCK):
        row = first_row + tl.arange(0, BLOCK)
        is_member = tl.load(expert_ids + row, row < stop, -1) == expert
        ones = is_member.to(tl.int32)
        tl.store(sorted_rows + expert * num_rows + count + tl.cumsum(ones) - 1, row, is_member)
        count += tl.sum(ones)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_matmul(
    rows,
    sorted_rows,
    counts,
    outputs,
    num_rows,
    token_stride,
    choice_stride,
    codes,
    scales,
    zero_points,
    output_scales,
    ENCODING: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Tiles are numbered expert by expert, so programs that share weights run at the same time.
    tile, number = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    num_tiles = tl.cdiv(tl.load(counts + number, number < EXPERTS, 0), ROWS)
    is_earlier = tl.cumsum(num_tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert >= EXPERTS:
        return

    place = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    is_row = (place < tl.load(counts + expert))[:, None]
    row = tl.load(sorted_rows + expert * num_rows + place[:, None], is_row, 0).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inputs = rows + row // CHOSEN * token_stride + row % CHOSEN * choice_stride
    output = expert * OUT + column

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, IN, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        values = tl.load(inputs + depth[None, :], is_row & (depth[None, :] < IN), 0.0)
        is_inside = (column < OUT) & (depth[:, None] < IN)
        weights = load_weights(
            codes,
            scales,
            zero_points,
            output_scales,
            output,
            depth[:, None],
            is_inside,
            ENCODING,
            STRIDE,
            GROUP,
            IN,
        )
        total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    tl.store(outputs + row * OUT + column, total, is_row & (column < OUT))
