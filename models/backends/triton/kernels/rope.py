"""Writes keys and values to the cache, in one kernel with the head norms and RoPE or without."""

import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.attention import QKV
from eyrie.models.backends.triton.kernels.kv_format import pool_arguments, store_kv
from eyrie.models.kv_cache import PagedKV

_HEADS_PER_PROGRAM, _STORE_BLOCK = 8, 1024


def rope_and_store(qkv: QKV, kv: PagedKV, layer: int, slots: Tensor) -> Tensor:
    """Returns the queries. A token whose slot is negative is padding, and is not stored."""
    count, num_heads, head_dim = qkv.heads.shape
    queries = qkv.heads.new_empty(count, qkv.num_query_heads, head_dim)
    query_scale, key_scale, eps, value_scale = qkv.norms or (None, None, 0.0, None)
    _rope_and_store[count, triton.cdiv(num_heads, _HEADS_PER_PROGRAM)](
        qkv.heads.contiguous(),
        *(factors.contiguous() for factors in qkv.cos_sin),
        query_scale,
        key_scale,
        value_scale,
        slots,
        queries,
        eps,
        *(1 / scale for scale in kv.scales[layer]),
        **pool_arguments(kv.pools[layer]),
        QUERY_HEADS=qkv.num_query_heads,
        KV_HEADS=qkv.head_shape.num_kv_heads,
        DIM=head_dim,
        HEAD_BLOCK=_HEADS_PER_PROGRAM,
        HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
    )
    return queries


def store(heads: Tensor, kv: PagedKV, layer: int, slots: Tensor) -> None:
    """`heads` is [tokens, k + v heads, head_dim]. Padding is not stored."""
    size = heads.shape[1:].numel()
    _store[len(heads), triton.cdiv(size, _STORE_BLOCK)](
        heads.contiguous(),
        slots,
        *(1 / scale for scale in kv.scales[layer]),
        **pool_arguments(kv.pools[layer]),
        SIZE=size,
        BLOCK=_STORE_BLOCK,
    )


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    heads,
    slots,
    key_factor,
    value_factor,
    pool,
    SLOT: tl.constexpr,
    FP8: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token).to(tl.int64)
    is_kept = (column < SIZE) & (slot >= 0)
    elements = tl.load(heads + token * SIZE + column, is_kept, 0.0).to(tl.float32)
    factor = tl.where(column < SIZE // 2, key_factor, value_factor)  # a latent's are equal
    store_kv(pool + slot * SLOT + column, elements, factor, is_kept, FP8)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rope_and_store(
    heads,
    cosines,
    sines,
    query_scale,
    key_scale,
    value_scale,
    slots,
    queries,
    eps,
    key_factor,
    value_factor,
    pool,
    SLOT: tl.constexpr,
    FP8: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    HEADS: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    inside, is_query = (head < HEADS) & (column < HALF), head < QUERY_HEADS
    offsets = (token * HEADS + head) * DIM + column
    front, back = _halves(heads + offsets, inside, HALF)

    if query_scale is not None:
        inverse = tl.rsqrt(tl.sum(front * front + back * back, 1, keep_dims=True) / DIM + eps)
        query_front, query_back = _halves(query_scale + column, column < HALF, HALF)
        key_front, key_back = _halves(key_scale + column, column < HALF, HALF)
        is_value = head >= QUERY_HEADS + KV_HEADS
        front_factor = inverse * tl.where(is_query, query_front, key_front)
        back_factor = inverse * tl.where(is_query, query_back, key_back)
        if value_scale is None:
            front *= tl.where(is_value, 1.0, front_factor)
            back *= tl.where(is_value, 1.0, back_factor)
        else:
            value_front, value_back = _halves(value_scale + column, column < HALF, HALF)
            front *= tl.where(is_value, inverse * value_front, front_factor)
            back *= tl.where(is_value, inverse * value_back, back_factor)

    cos_front, cos_back = _halves(cosines + offsets, inside, HALF)
    sin_front, sin_back = _halves(sines + offsets, inside, HALF)
    front, back = front * cos_front + back * sin_front, back * cos_back + front * sin_back

    if QUERY_HEADS:
        as_query = queries + (token * QUERY_HEADS + head) * DIM + column
        tl.store(as_query, front, inside & is_query)
        tl.store(as_query + HALF, back, inside & is_query)
    slot = tl.load(slots + token).to(tl.int64)
    in_pool = pool + slot * SLOT + (head - QUERY_HEADS) * DIM + column
    is_kept = inside & (head >= QUERY_HEADS) & (slot >= 0)
    factor = tl.where(head < QUERY_HEADS + KV_HEADS, key_factor, value_factor)
    store_kv(in_pool, front, factor, is_kept, FP8)
    store_kv(in_pool + HALF, back, factor, is_kept, FP8)


@triton.jit
def _halves(fronts, inside, HALF: tl.constexpr):
    front = tl.load(fronts, inside, 0.0).to(tl.float32)
    return front, tl.load(fronts + HALF, inside, 0.0).to(tl.float32)
