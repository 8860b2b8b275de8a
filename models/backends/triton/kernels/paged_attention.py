"""Attention straight from the pages, for prefill, decoding and verification alike.

A program takes one KV head and one tile: a few consecutive tokens of a span, with a group of query
heads that share that KV head. Where that makes too few programs to fill a GPU, several split the
tile's context between them, and a second kernel merges their results.
"""

import math
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.kv_cache import PagedKV

_ENOUGH_PROGRAMS = 512
_MAX_SPLITS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))
_TYPICAL_SPAN = 4  # a token and its drafts
# Beyond this head size, or half of it in float32, a program has room for only a few queries.
_WIDE_HEAD, _WIDE_GROUP = 256, 16


class Tile(NamedTuple):
    """One entry of the kernel's work table. An entry with no tokens is padding."""

    first_token: int  # in the packed batch
    num_tokens: int
    position: int  # of the first token
    first_page: int  # where its sequence's pages begin in the table of pages
    window_lag: int


class TileShape(NamedTuple):
    """How the work is divided. It depends only on the batch's size, so a CUDA graph can hold it."""

    group: int  # query heads in a program
    tile_tokens: int
    tile_rows: int  # tokens times grouped heads, rounded up
    num_splits: int

    @classmethod
    def choose(cls, kv: PagedKV, num_tokens: int) -> Self:
        heads, group = kv.heads, kv.heads.queries_per_kv
        rows = max(16 if num_tokens <= 256 else 64, triton.next_power_of_2(group * _TYPICAL_SPAN))
        if heads.head_dim * kv.device_config.dtype.itemsize > 2 * _WIDE_HEAD:
            group = math.gcd(group, _WIDE_GROUP)
            rows = 32 if kv.device_config.dtype.itemsize == 2 else 16
        splits = _ENOUGH_PROGRAMS // (num_tokens * heads.num_heads // group)
        return cls(group, rows // group, rows, min(max(splits, 1), _MAX_SPLITS))


class Work(NamedTuple):
    """A batch's tiles, and the pages that they read."""

    tiles: Tensor
    pages: Tensor
    latest_keys: Tensor  # for each token, in bidirectional layers
    shape: TileShape


def attend(
    queries: Tensor,
    kv: PagedKV,
    layer: int,
    work: Work,
    scale: float,
    relative_bias: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, heads * value_dim]. The rows of tokens in no tile are not written."""
    (count, num_heads, head_dim), (tiles, pages, latest_keys, shape) = queries.shape, work
    pool, attention_range = kv.pools[layer], kv.attention_ranges[layer]
    dim_block, rest = _block_for(kv.value_dim), head_dim - kv.value_dim
    parts = attended = queries.new_empty(count, num_heads, kv.value_dim)
    logsumexp = None
    if shape.num_splits > 1:
        logsumexp = queries.new_empty(count * num_heads, shape.num_splits, dtype=torch.float32)
        parts = logsumexp.new_empty(*logsumexp.shape, kv.value_dim)
    key_bytes = dim_block * queries.itemsize
    _attend[len(tiles), num_heads // shape.group, shape.num_splits](
        queries.contiguous(),
        pool,
        None if relative_bias is None else relative_bias.contiguous(),
        tiles,
        pages,
        latest_keys if layer in kv.bidirectional_layers else None,
        parts,
        logsumexp,
        math.log2(math.e) * scale,
        shape.num_splits,
        WINDOW=attention_range.window or 0,
        BLOCK=attention_range.block or 0,
        EXTENT=0 if relative_bias is None else relative_bias.shape[2],
        PAGE=kv.page_size,
        SLOT=pool.stride(0),
        HEADS=num_heads,
        KV_HEADS=kv.heads.num_kv_heads,
        GROUP=shape.group,
        DIM=kv.value_dim,
        DIM_BLOCK=dim_block,
        REST=rest,
        REST_BLOCK=_block_for(rest),
        ROWS=shape.tile_rows,
        KEYS=64 if key_bytes <= 256 else 32 if key_bytes <= 512 else 16,  # to fit in shared memory
        num_warps=8 if head_dim > _WIDE_HEAD else 4,
        num_stages=2,
    )
    if logsumexp is not None:
        _merge[(len(logsumexp),)](
            parts,
            logsumexp,
            attended,
            shape.num_splits,
            DIM=kv.value_dim,
            DIM_BLOCK=dim_block,
            SPLIT_BLOCK=_MAX_SPLITS,
        )
    return attended.flatten(1)


def _block_for(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit(
    do_not_specialize=["num_splits"],
    do_not_specialize_on_alignment=["tiles", "pages", "latest_keys"],
)
def _attend(
    queries,
    pool,
    bias,
    tiles,
    pages,
    latest_keys,
    parts,
    logsumexp,
    scale,
    num_splits,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    EXTENT: tl.constexpr,
    PAGE: tl.constexpr,
    SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    REST: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A latent key is DIM elements, which are also its value, and then the REST."""
    tile, split = tiles + 5 * tl.program_id(0), tl.program_id(2)
    first_head = tl.program_id(1) * GROUP
    kv_head = first_head // (HEADS // KV_HEADS)
    first_token, num_tokens = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    start, first_page, lag = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    if num_tokens == 0:
        return

    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token = row // GROUP
    # Among all the heads of the batch.
    head = (first_token + token) * HEADS + first_head + row % GROUP
    is_row, rest = (token < num_tokens)[:, None], tl.arange(0, REST_BLOCK)[None, :]
    inside, own = is_row & (column < DIM), queries + head[:, None] * (DIM + REST)
    query = tl.load(own + column, inside, 0.0)
    if REST:
        query_rest = tl.load(own + DIM + rest, is_row & (rest < REST), 0.0)
    position = start + token
    earliest, latest = _earliest(position, start, lag, WINDOW, BLOCK), position
    low, high = _earliest(start, start, lag, WINDOW, BLOCK), start + num_tokens
    if latest_keys is not None:
        latest = tl.load(latest_keys + first_token + token, token < num_tokens, 0)
        high = tl.max(latest) + 1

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
        stored = pool + ((page * PAGE + key % PAGE) * SLOT + kv_head * DIM)[:, None]
        is_stored = (key < stop)[:, None] & (column < DIM)
        keys = tl.load(stored + column, is_stored, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if REST:
            values = keys
            keys_rest = tl.load(stored + DIM + rest, (key < stop)[:, None] & (rest < REST), 0.0)
            scores = tl.dot(query_rest, tl.trans(keys_rest), scores, input_precision="ieee")
        else:
            values = tl.load(stored + KV_HEADS * DIM + column, is_stored, 0.0)
        scores *= scale
        if EXTENT:
            distance = position[:, None] - key[None, :]
            is_near = is_row & (distance >= 0) & (distance < EXTENT)
            added = tl.load(bias + head[:, None] * EXTENT + distance, is_near, 0.0)
            scores += added.to(tl.float32) * _LOG2_E

        is_visible = (earliest[:, None] <= key[None, :]) & (key[None, :] <= latest[:, None])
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
def _earliest(position, start, lag, WINDOW: tl.constexpr, BLOCK: tl.constexpr):
    if WINDOW:
        earliest = tl.maximum(tl.where(lag > 0, start - lag, position) - WINDOW + 1, 0)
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
