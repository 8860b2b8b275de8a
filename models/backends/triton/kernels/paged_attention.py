"""Causal attention straight from the pages, for prefill, decoding and verification alike.

A program takes one KV head and one tile: a few consecutive tokens of a span, with all the query
heads that share that KV head. Where that makes too few programs to fill a GPU, several split the
tile's context between them, and a second kernel merges their results.
"""

import math
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.kv_cache import AttentionRange, HeadShape

_ENOUGH_PROGRAMS = 512
_MAX_SPLITS = 32
_TYPICAL_SPAN = 4  # a token and its drafts


class Tile(NamedTuple):
    """One entry of the kernel's work table. An entry with no tokens is padding."""

    first_token: int  # in the packed batch
    num_tokens: int
    position: int  # of the first token
    first_page: int  # where its sequence's pages begin in the table of pages
    window_lag: int


class TileShape(NamedTuple):
    """How the work is divided. It depends only on the batch's size, so a CUDA graph can hold it."""

    tile_tokens: int
    tile_rows: int  # tokens times grouped heads, rounded up
    num_splits: int

    @classmethod
    def choose(cls, heads: HeadShape, num_tokens: int) -> Self:
        group = heads.queries_per_kv
        rows = max(16 if num_tokens <= 256 else 64, triton.next_power_of_2(group * _TYPICAL_SPAN))
        splits = _ENOUGH_PROGRAMS // (num_tokens * heads.num_kv_heads)
        return cls(rows // group, rows, min(max(splits, 1), _MAX_SPLITS))


def attend(
    queries: Tensor,
    pool: Tensor,
    tiles: Tensor,
    pages: Tensor,
    page_size: int,
    attention_range: AttentionRange,
    shape: TileShape,
) -> Tensor:
    """Returns [tokens, heads * d]. The rows of tokens that are in no tile are not written."""
    count, num_heads, head_dim = queries.shape
    num_kv_heads, dim_block = pool.shape[1] // 2, max(16, triton.next_power_of_2(head_dim))
    parts = attended = torch.empty_like(queries)
    logsumexp = None
    if shape.num_splits > 1:
        logsumexp = queries.new_empty(count * num_heads, shape.num_splits, dtype=torch.float32)
        parts = logsumexp.new_empty(*logsumexp.shape, head_dim)
    _attend[len(tiles), num_kv_heads, shape.num_splits](
        queries,
        pool,
        tiles,
        pages,
        parts,
        logsumexp,
        math.log2(math.e) / math.sqrt(head_dim),
        shape.num_splits,
        WINDOW=attention_range.window or 0,
        BLOCK=attention_range.block or 0,
        PAGE=page_size,
        KV_HEADS=num_kv_heads,
        GROUP=num_heads // num_kv_heads,
        DIM=head_dim,
        DIM_BLOCK=dim_block,
        ROWS=shape.tile_rows,
        KEYS=64 if dim_block * queries.itemsize <= 256 else 32,  # to fit in shared memory
        num_stages=2,
    )
    if logsumexp is not None:
        _merge[(len(logsumexp),)](
            parts,
            logsumexp,
            attended,
            shape.num_splits,
            DIM=head_dim,
            DIM_BLOCK=dim_block,
            SPLIT_BLOCK=_MAX_SPLITS,
        )
    return attended.flatten(1)


@triton.jit(do_not_specialize=["num_splits"], do_not_specialize_on_alignment=["tiles", "pages"])
def _attend(
    queries,
    pool,
    tiles,
    pages,
    parts,
    logsumexp,
    scale,
    num_splits,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    tile, kv_head, split = tiles + 5 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_token, num_tokens = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    start, first_page, lag = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    if num_tokens == 0:
        return

    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token = row // GROUP
    # Among all the heads of the batch.
    head = ((first_token + token) * KV_HEADS + kv_head) * GROUP + row % GROUP
    inside = (token < num_tokens)[:, None] & (column < DIM)
    query = tl.load(queries + head[:, None] * DIM + column, inside, 0.0)
    position = start + token
    earliest = _earliest(position, lag, WINDOW, BLOCK)

    low, high = _earliest(start, lag, WINDOW, BLOCK), start + num_tokens
    split_len = tl.cdiv(high - low, num_splits * KEYS) * KEYS
    begin = low + split * split_len
    stop = tl.minimum(begin + split_len, high)

    # This is an online softmax, in base 2. A query may see none of a split's keys.
    max_score = tl.full([ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
    for first_key in range(begin, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        page = tl.load(pages + first_page + key // PAGE, key < stop, 0).to(tl.int64)
        stored = pool + ((page * PAGE + key % PAGE) * 2 * KV_HEADS + kv_head)[:, None] * DIM
        is_stored = (key < stop)[:, None] & (column < DIM)
        keys = tl.load(stored + column, is_stored, 0.0)
        values = tl.load(stored + KV_HEADS * DIM + column, is_stored, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        is_visible = (earliest[:, None] <= key[None, :]) & (key[None, :] <= position[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        max_score, weight_sum = new_max, weight_sum * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    weight_sum = tl.maximum(weight_sum, 1e-30)
    part = head * num_splits + split
    tl.store(parts + part[:, None] * DIM + column, total / weight_sum[:, None], inside)
    if logsumexp is not None:
        tl.store(logsumexp + part, max_score + tl.log2(weight_sum), token < num_tokens)


@triton.jit
def _earliest(position, lag, WINDOW: tl.constexpr, BLOCK: tl.constexpr):
    if WINDOW:
        earliest = tl.maximum(position - lag - WINDOW + 1, 0)
    elif BLOCK:
        earliest = position - position % BLOCK
    else:
        earliest = position * 0
    return earliest


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    parts,
    logsumexp,
    attended,
    num_splits,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
):
    head, split, column = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    part, is_part = head * num_splits + split, split < num_splits
    logs = tl.load(logsumexp + part, is_part, -float("inf"))
    inside = is_part[:, None] & (column < DIM)[None, :]
    rows = tl.load(parts + part[:, None] * DIM + column[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(rows * weights[:, None], 0) / tl.sum(weights)
    tl.store(attended + head * DIM + column, merged, column < DIM)
