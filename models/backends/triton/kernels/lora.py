"""Adds each row's own LoRA update to the result of a matmul. The host never reads the choice.

One kernel *shrinks* the rows by A, and the other *expands* them by B. A program takes a tile of
rows for one update of one adapter, and reads no weights if none of the rows uses that adapter.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _RANKS, _DEPTH, _COLUMNS = 16, 16, 128, 128
# A few rows make too few tiles to fill a GPU, so several programs each sum a part of the inputs.
_FEW_ROWS, _MAX_SPLITS = 128, 16


class StackedUpdates(NamedTuple):
    """All the adapters' updates of one linear layer. Each has as many lines as its rank."""

    table: Tensor  # int32 [adapters, updates, 4]: first line, rank, first output, outputs
    a: Tensor  # [lines, in]
    b: Tensor  # [lines, the most outputs], times the scale
    max_rank: int
    gains: Tensor | None  # float32 [adapters, outputs]
    bias: Tensor | None  # of the layer, which the gains must leave alone


def add_lora(rows: Tensor, ids: Tensor, updates: StackedUpdates, outputs: Tensor) -> None:
    """The last of the `ids` also holds for any further rows."""
    (num_rows, in_features), width = rows.shape, updates.b.shape[1]
    num_adapters, num_updates, _ = updates.table.shape
    num_steps = triton.cdiv(in_features, _DEPTH)
    split_steps = triton.cdiv(num_steps, _MAX_SPLITS if num_rows <= _FEW_ROWS else 1)
    num_splits = triton.cdiv(num_steps, split_steps)
    rank = triton.cdiv(updates.max_rank, _RANKS) * _RANKS
    reduced = rows.new_empty(num_splits, num_updates, num_rows, rank, dtype=torch.float32)
    grid = triton.cdiv(num_rows, _ROWS), num_adapters * num_updates
    shared = ids, len(ids), num_rows, updates.table, reduced
    sizes = {"UPDATES": num_updates, "MAX_RANK": rank, "ROWS": _ROWS, "RANKS": _RANKS}
    _shrink[(*grid, num_splits)](
        *shared, rows, updates.a, split_steps * _DEPTH, IN=in_features, DEPTH=_DEPTH, **sizes
    )
    _expand[(*grid, triton.cdiv(width, _COLUMNS))](
        *shared,
        updates.b,
        updates.gains,
        updates.bias,
        outputs,
        num_splits,
        WIDTH=width,
        GAINS=0 if updates.gains is None else updates.gains.shape[1],
        OUT=outputs.shape[1],
        COLUMNS=_COLUMNS,
        **sizes,
    )


@triton.jit
def _own_rows(ids, num_ids, num_rows, UPDATES: tl.constexpr, ROWS: tl.constexpr):
    """The program's rows, and which of them use its adapter. Both are columns."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lora_id = tl.load(ids + tl.minimum(row, num_ids - 1))
    return row, (row < num_rows) & (lora_id == tl.program_id(1) // UPDATES + 1)


@triton.jit(do_not_specialize=["num_ids", "num_rows"])
def _shrink(
    ids,
    num_ids,
    num_rows,
    table,
    reduced,
    rows,
    a,
    split_size,
    IN: tl.constexpr,
    DEPTH: tl.constexpr,
    UPDATES: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    row, is_own = _own_rows(ids, num_ids, num_rows, UPDATES, ROWS)
    if tl.sum(is_own.to(tl.int32)) == 0:
        return

    entry, split = table + 4 * tl.program_id(1), tl.program_id(2)
    first_line, rank = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    sums = reduced + ((split * UPDATES + tl.program_id(1) % UPDATES) * num_rows + row) * MAX_RANK
    for lowest in range(0, rank, RANKS):
        line = (lowest + tl.arange(0, RANKS))[None, :]
        total = tl.zeros([ROWS, RANKS], tl.float32)
        for first in range(0, split_size, DEPTH):
            depth = split * split_size + first + tl.arange(0, DEPTH)
            values = tl.load(rows + row * IN + depth[None, :], is_own & (depth[None, :] < IN), 0.0)
            is_inside = (line < rank) & (depth[:, None] < IN)
            weights = tl.load(a + (first_line + line) * IN + depth[:, None], is_inside, 0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        tl.store(sums + line, total, is_own)


@triton.jit(do_not_specialize=["num_ids", "num_rows", "num_splits"])
def _expand(
    ids,
    num_ids,
    num_rows,
    table,
    reduced,
    b,
    gains,
    bias,
    outputs,
    num_splits,
    WIDTH: tl.constexpr,
    GAINS: tl.constexpr,
    OUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    UPDATES: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
):
    row, is_own = _own_rows(ids, num_ids, num_rows, UPDATES, ROWS)
    entry, first_column = table + 4 * tl.program_id(1), tl.program_id(2) * COLUMNS
    width = tl.load(entry + 3)
    if (tl.sum(is_own.to(tl.int32)) == 0) | (first_column >= width):
        return

    first_line, rank = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    column = (first_column + tl.arange(0, COLUMNS))[None, :]
    output, is_output = tl.load(entry + 2) + column, column < width
    total = tl.load(outputs + row * OUT + output, is_own & is_output, 0.0).to(tl.float32)
    for lowest in range(0, rank, RANKS):
        line = lowest + tl.arange(0, RANKS)
        values = tl.zeros([ROWS, RANKS], tl.float32)
        for split in range(num_splits):
            at = (split * UPDATES + tl.program_id(1) % UPDATES) * num_rows + row
            values += tl.load(reduced + at * MAX_RANK + line[None, :], is_own, 0.0)
        is_inside = (line[:, None] < rank) & is_output
        weights = tl.load(b + (first_line + line[:, None]) * WIDTH + column, is_inside, 0.0)
        total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
    if gains is not None:
        gain = tl.load(gains + tl.program_id(1) // UPDATES * GAINS + output, is_output, 1.0)
        total *= gain
        if bias is not None:
            total += (1 - gain) * tl.load(bias + output, is_output, 0.0).to(tl.float32)
    tl.store(outputs + row * OUT + output, total, is_own & is_output)
