"""Attention straight from the pages, for prefill, decoding and verification alike.

A program takes one entry of a launch's work table (see `tiling`), and one group of query heads.
A second kernel merges the results of the tiles that were split.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.backends.triton.kernels.kv_format import load_kv, pool_arguments
from eyrie.models.backends.triton.tiling import Entry, Launch, block_for
from eyrie.models.kv_cache import PagedKV

_LOG2_E = tl.constexpr(math.log2(math.e))
_ENTRY_SIZE = tl.constexpr(len(Entry._fields))
_MERGED_SPLITS, _MERGED_COLUMNS = 16, 512  # at a time, in each program


class Work(NamedTuple):
    """A batch's tiles, and the pages that they read."""

    launches: Sequence[Launch]
    entries: Sequence[Tensor]  # for each launch
    merges: Tensor  # for each token: its first part, and its number of splits
    pages: Tensor
    latest_keys: Tensor  # for each token, in bidirectional layers
    step: int  # in a chain of drafts; the tiles are this many positions further on


def attend(
    queries: Tensor,
    kv: PagedKV,
    layer: int,
    work: Work,
    scale: float,
    relative_bias: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, heads * value_dim]. The rows of tokens in no tile are not written."""
    count, num_heads, head_dim = queries.shape
    pool, attention_range = kv.pools[layer], kv.attention_ranges[layer]
    dim_block, rest = block_for(kv.value_dim), head_dim - kv.value_dim
    attended = queries.new_empty(count, num_heads, kv.value_dim)
    num_parts = sum(launch.num_parts for launch in work.launches)
    logsumexp = queries.new_empty(num_parts, num_heads, dtype=torch.float32)
    parts = logsumexp.new_empty(num_parts, num_heads, kv.value_dim)
    queries = queries.contiguous()
    bias = None if relative_bias is None else relative_bias.contiguous()
    for (tiling, group, *_), entries in zip(work.launches, work.entries, strict=True):
        # Programs start in the order of the entries, so a graph's padding delays none of them.
        _attend[(len(entries) * num_heads // group,)](
            queries,
            bias,
            entries,
            work.pages,
            work.latest_keys if layer in kv.bidirectional_layers else None,
            attended,
            parts,
            logsumexp,
            math.log2(math.e) * scale * kv.scales[layer].key,
            kv.scales[layer].value,
            work.step,
            **pool_arguments(pool),
            OPERAND=_operand_type(queries.dtype, pool.dtype),
            WINDOW=attention_range.window or 0,
            BLOCK=attention_range.block or 0,
            EXTENT=0 if bias is None else bias.shape[2],
            PAGE=kv.page_size,
            HEADS=num_heads,
            KV_HEADS=kv.heads.num_kv_heads,
            GROUP=group,
            DIM=kv.value_dim,
            DIM_BLOCK=dim_block,
            REST=rest,
            REST_BLOCK=block_for(rest),
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
    head_block = max(1, _MERGED_COLUMNS // dim_block)
    _merge[len(work.merges), triton.cdiv(num_heads, head_block)](
        work.merges,
        parts,
        logsumexp,
        attended,
        HEADS=num_heads,
        DIM=kv.value_dim,
        SPLIT_BLOCK=_MERGED_SPLITS,
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
    )
    return attended.flatten(1)


def _operand_type(queries: torch.dtype, pool: torch.dtype) -> object:
    """The type of the products' operands. FP8 widens to float16 more cheaply than to bfloat16."""
    if queries == torch.float32:
        return tl.float32
    return tl.bfloat16 if queries == pool == torch.bfloat16 else tl.float16


@triton.jit(
    do_not_specialize=["step"],
    do_not_specialize_on_alignment=["entries", "pages", "latest_keys"],
)
def _attend(
    queries,
    bias,
    entries,
    pages,
    latest_keys,
    attended,
    parts,
    logsumexp,
    scale,
    value_scale,
    step,
    pool,
    SLOT: tl.constexpr,
    FP8: tl.constexpr,
    OPERAND: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    EXTENT: tl.constexpr,
    PAGE: tl.constexpr,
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
    entry = entries + tl.program_id(0) // (HEADS // GROUP) * _ENTRY_SIZE
    num_tokens = tl.load(entry + 1)
    if num_tokens == 0:
        return
    first_token, start = tl.load(entry).to(tl.int64), tl.load(entry + 2) + step
    first_page, lag = tl.load(entry + 3), tl.load(entry + 4)
    num_splits, first_part, split = tl.load(entry + 5), tl.load(entry + 6), tl.load(entry + 7)
    lag = tl.where(lag > 0, lag + step, 0)
    first_head = tl.program_id(0) % (HEADS // GROUP) * GROUP
    kv_head = first_head // (HEADS // KV_HEADS)

    row, column = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    token, own_head = row // GROUP, first_head + row % GROUP
    head = (first_token + token) * HEADS + own_head  # among all the heads of the batch
    is_row, rest = (token < num_tokens)[:, None], tl.arange(0, REST_BLOCK)[None, :]
    inside, own = is_row & (column < DIM), queries + head[:, None] * (DIM + REST)
    query = tl.load(own + column, inside, 0.0).to(OPERAND)
    if REST:
        query_rest = tl.load(own + DIM + rest, is_row & (rest < REST), 0.0).to(OPERAND)
    position = start + token
    earliest, latest = _earliest(position, start, lag, WINDOW, BLOCK), position
    low, high = _earliest(start, start, lag, WINDOW, BLOCK), start + num_tokens
    # Every token of the tile sees the keys from here to `start`, so they need no mask.
    first_shared = _earliest(high - 1, start, lag, WINDOW, BLOCK)
    if latest_keys is not None:
        latest = tl.load(latest_keys + first_token + token, token < num_tokens, 0)
        high = tl.max(latest) + 1

    num_blocks = tl.cdiv(high - low, KEYS)
    begin = low + num_blocks * split // num_splits * KEYS
    stop = tl.minimum(low + num_blocks * (split + 1) // num_splits * KEYS, high)

    # This is an online softmax, in base 2. A query may see none of a split's keys.
    max_score = tl.full([ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
    for first_key in range(begin, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        page = tl.load(pages + first_page + key // PAGE, key < stop, 0).to(tl.int64)
        stored = pool + ((page * PAGE + key % PAGE) * SLOT + kv_head * DIM)[:, None]
        is_stored = (key < stop)[:, None] & (column < DIM)
        keys = load_kv(stored + column, is_stored, FP8).to(OPERAND)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if REST:
            values = keys
            is_rest = (key < stop)[:, None] & (rest < REST)
            keys_rest = load_kv(stored + DIM + rest, is_rest, FP8).to(OPERAND)
            scores = tl.dot(query_rest, tl.trans(keys_rest), scores, input_precision="ieee")
        else:
            values = load_kv(stored + KV_HEADS * DIM + column, is_stored, FP8).to(OPERAND)
        # The scores stay out of the branch. Triton would not see that the two products are a
        # chain, and would spread each row over several warps.
        mask = tl.zeros([ROWS, KEYS], tl.float32)
        if (first_key < first_shared) | (first_key + KEYS > start + 1):
            is_visible = (earliest[:, None] <= key[None, :]) & (key[None, :] <= latest[:, None])
            mask = tl.where(is_visible, 0.0, -float("inf"))
        scores = scores * scale + mask
        if EXTENT:
            distance = position[:, None] - key[None, :]
            is_near = is_row & (distance >= 0) & (distance < EXTENT)
            added = tl.load(bias + head[:, None] * EXTENT + distance, is_near, 0.0)
            scores += added.to(tl.float32) * _LOG2_E

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        max_score, weight_sum = new_max, weight_sum * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(OPERAND), values, total, input_precision="ieee")

    weight_sum = tl.maximum(weight_sum, 1e-30)
    total *= (value_scale / weight_sum)[:, None]
    if num_splits == 1:
        tl.store(attended + head[:, None] * DIM + column, total, inside)
    else:
        part = (first_part + token * num_splits + split) * HEADS + own_head
        tl.store(parts + part[:, None] * DIM + column, total, inside)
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


@triton.jit(do_not_specialize_on_alignment=["merges"])
def _merge(
    merges,
    parts,
    logsumexp,
    attended,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    num_splits = tl.load(merges + 2 * token + 1)
    if num_splits < 2:
        return
    first_part = tl.load(merges + 2 * token)
    head, column = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM_BLOCK)
    max_log = tl.full([HEAD_BLOCK], -1e30, tl.float32)
    weight_sum = tl.zeros([HEAD_BLOCK], tl.float32)
    total = tl.zeros([HEAD_BLOCK, DIM_BLOCK], tl.float32)
    for first_split in range(0, num_splits, SPLIT_BLOCK):
        split = first_split + tl.arange(0, SPLIT_BLOCK)[None, :]
        part = (first_part + split) * HEADS + head[:, None]  # [heads, splits]
        is_part = (split < num_splits) & (head < HEADS)[:, None]
        logs = tl.load(logsumexp + part, is_part, -float("inf"))
        inside = is_part[:, :, None] & (column < DIM)[None, None, :]
        rows = tl.load(parts + part[:, :, None] * DIM + column[None, None, :], inside, 0.0)
        new_max = tl.maximum(max_log, tl.max(logs, 1))
        weights, decay = tl.exp2(logs - new_max[:, None]), tl.exp2(max_log - new_max)
        max_log, weight_sum = new_max, weight_sum * decay + tl.sum(weights, 1)
        total = total * decay[:, None] + tl.sum(rows * weights[:, :, None], 1)
    merged = total / tl.maximum(weight_sum, 1e-30)[:, None]
    places = attended + (token * HEADS + head[:, None]) * DIM + column[None, :]
    tl.store(places, merged, (head < HEADS)[:, None] & (column < DIM)[None, :])
