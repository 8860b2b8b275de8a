"""The gated delta net in three kernels: the convolution, the recurrence and the gated norm.

The recurrence takes 16 tokens at a time, as matmuls. The updates u of a chunk's tokens depend on
each other: (I + A) u = strength * (v - k S), where A[i, j] is token i's strength, times the product
of the two keys and the decay from token j to token i. Prefill and decoding share this form.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eyrie.models.recurrence import UNIT_EPS, DeltaNetParams, PackedSpan
from eyrie.models.state_cache import StatePool

_CHUNK, _CHANNEL_BLOCK, _COLUMN_BLOCK = tl.constexpr(16), 128, 32
_SPAN_FIELDS, _UNIT_EPS = tl.constexpr(len(PackedSpan._fields)), tl.constexpr(UNIT_EPS)
# A chunk's decays are differences of running sums, which one huge term would make imprecise.
_MIN_LOG_DECAY = tl.constexpr(-30.0)


class StateWork(NamedTuple):
    spans: Tensor  # [spans, the fields of `PackedSpan`]; one of length 0 is padding
    snapshots: Tensor
    num_rows: int  # at least the tokens and the replayed drafts


def delta_net(
    pool: StatePool, layer: int, params: DeltaNetParams, work: StateWork, qkvz: Tensor, ba: Tensor
) -> Tensor:
    """`StateMetadata.delta_net`. Padding writes no state, and its outputs mean nothing."""
    shape, (spans, snapshots, num_rows), qkvz = pool.shape, work, qkvz.contiguous()
    rows = qkvz.new_empty(num_rows, shape.input_size)
    _convolve[len(spans), triton.cdiv(shape.input_size, _CHANNEL_BLOCK)](
        qkvz,
        ba.contiguous(),
        params.taps,
        pool.inputs[layer],
        spans,
        snapshots,
        rows,
        CHANNELS=shape.num_channels,
        INPUTS=shape.input_size,
        QKVZ=qkvz.shape[1],
        TAPS=shape.kernel_size,
        SLOT=pool.inputs[layer].stride(0),
        BLOCK=_CHANNEL_BLOCK,
    )
    read = qkvz.new_empty(len(qkvz), shape.value_size, dtype=torch.float32)
    _recur[len(spans), shape.num_value_heads, triton.cdiv(shape.value_dim, _COLUMN_BLOCK)](
        rows,
        params.decay_rates,
        params.decay_biases,
        pool.matrices[layer],
        spans,
        snapshots,
        read,
        KEY_HEADS=shape.num_key_heads,
        HEADS=shape.num_value_heads,
        KEY_DIM=shape.key_dim,
        DIM=shape.value_dim,
        KEY_BLOCK=max(16, triton.next_power_of_2(shape.key_dim)),
        COLUMNS=_COLUMN_BLOCK,
        PRECISION="ieee" if qkvz.dtype == torch.float32 else "tf32",
        num_stages=2,
    )
    out = qkvz.new_empty(read.shape)
    _norm_and_gate[len(out), shape.num_value_heads](
        read,
        qkvz[:, shape.num_channels :],
        params.norm_scale,
        out,
        params.eps,
        QKVZ=qkvz.shape[1],
        DIM=shape.value_dim,
        BLOCK=triton.next_power_of_2(shape.value_dim),
        num_warps=1,
    )
    return out


@triton.jit
def _load_span(spans):
    fields = spans + tl.program_id(0) * _SPAN_FIELDS
    return (
        tl.load(fields).to(tl.int64),
        tl.load(fields + 1),
        tl.load(fields + 2).to(tl.int64),
        tl.load(fields + 3).to(tl.int64),
        tl.load(fields + 4),
        tl.load(fields + 5),
        tl.load(fields + 6),
        tl.load(fields + 7),
    )


@triton.jit(do_not_specialize_on_alignment=["spans", "snapshots"])
def _convolve(
    qkvz,
    ba,
    taps,
    inputs,
    spans,
    snapshots,
    rows,
    CHANNELS: tl.constexpr,
    INPUTS: tl.constexpr,
    QKVZ: tl.constexpr,
    TAPS: tl.constexpr,
    SLOT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fills some channels of a span's rows, and stores their inputs. b and a are only copied."""
    token, length, row, source, num_replayed, num_drafts, first, num_snapshots = _load_span(spans)
    if length == 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_convolved, lanes = channel < CHANNELS, tl.arange(0, _CHUNK)[:, None]
    num_rows, num_stored = num_replayed + length, TAPS - 1 + num_replayed
    origins = (inputs + source * SLOT, qkvz + token * QKVZ, ba + token * (INPUTS - CHANNELS))
    span = (origins, source >= 0, num_stored, channel)

    for start in range(0, num_rows, _CHUNK):
        index = start + lanes
        inside = (index < num_rows) & (channel < INPUTS)
        total = tl.zeros((_CHUNK, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            given = _load_inputs(span, index + tap, inside, CHANNELS, INPUTS, QKVZ)
            total += given * tl.load(taps + tap * CHANNELS + channel, is_convolved, 0.0)
        result = tl.where(is_convolved, total * tl.sigmoid(total), given)
        tl.store(rows + (row + index) * INPUTS + channel, result, inside)

    # The span's own slot, which may be its source, comes last. There inputs only move to the front.
    for number in range(num_snapshots):
        num_tokens = tl.load(snapshots + 2 * (first + number))
        slot = tl.load(snapshots + 2 * (first + number) + 1).to(tl.int64)
        num_kept = TAPS - 1 + tl.where(number == num_snapshots - 1, num_drafts, 0)
        for start in range(0, num_kept, _CHUNK):
            index = start + lanes
            inside = (index < num_kept) & (channel < INPUTS)
            kept = _load_inputs(span, num_tokens + index, inside, CHANNELS, INPUTS, QKVZ)
            tl.debug_barrier()  # another thread may not yet have read what this one overwrites
            tl.store(inputs + slot * SLOT + index * INPUTS + channel, kept, inside)


@triton.jit
def _load_inputs(
    span, index, inside, CHANNELS: tl.constexpr, INPUTS: tl.constexpr, QKVZ: tl.constexpr
):
    """A span's inputs are counted from the first that its convolution reads."""
    origins, has_source, num_stored, channel = span
    stored, qkvz, ba = origins
    own = index - num_stored
    earlier = tl.load(stored + index * INPUTS + channel, inside & (own < 0) & has_source, 0.0)
    is_own, of_ba = inside & (own >= 0), channel - CHANNELS
    convolved = tl.load(qkvz + own * QKVZ + channel, is_own & (of_ba < 0), 0.0)
    copied = tl.load(ba + own * (INPUTS - CHANNELS) + of_ba, is_own & (of_ba >= 0), 0.0)
    return earlier.to(tl.float32) + convolved.to(tl.float32) + copied.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["spans", "snapshots"])
def _recur(
    rows,
    decay_rates,
    decay_biases,
    matrices,
    spans,
    snapshots,
    read,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Runs some columns of one head's matrix over a span. Chunks end at each snapshot."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * DIM
    token, length, row, source, num_replayed, _drafts, first, num_snapshots = _load_span(spans)
    if length == 0:
        return
    head, lanes = tl.program_id(1), tl.arange(0, _CHUNK)
    dims, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, (columns < DIM)[None, :]
    tile = matrices + (head * KEY_DIM + dims[:, None]) * DIM + columns[None, :]
    in_tile = is_dim[:, None] & is_column
    state = tl.load(tile + source * (HEADS * KEY_DIM * DIM), in_tile & (source >= 0), 0.0)
    rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
    key_dims = head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    own_columns = head * DIM + columns[None, :]

    done = 0
    for number in range(num_snapshots + 1):  # the last round has the drafts
        is_stored, snapshot = number < num_snapshots, snapshots + 2 * (first + number)
        stop = tl.load(snapshot, is_stored, num_replayed + length)
        for start in range(done, stop, _CHUNK):
            index = start + lanes
            own, inside = rows + (row + index) * (CHANNELS + 2 * HEADS), index < stop
            in_keys, in_values = inside[:, None] & is_dim[None, :], inside[:, None] & is_column
            queries = _load_unit(own[:, None] + key_dims, in_keys) * KEY_DIM**-0.5
            keys = _load_unit(own[:, None] + KEYS + key_dims, in_keys)
            values = tl.load(own[:, None] + 2 * KEYS + own_columns, in_values, 0.0)
            b = tl.load(own + CHANNELS + head, inside, 0.0).to(tl.float32)
            a = tl.load(own + CHANNELS + HEADS + head, inside, 0.0).to(tl.float32) + bias
            strengths = tl.where(inside, tl.sigmoid(b), 0.0)
            log_decays = tl.where(inside, tl.maximum(-rate * _softplus(a), _MIN_LOG_DECAY), 0.0)
            state, result = _advance(state, queries, keys, values, strengths, log_decays, PRECISION)
            place = (token + index - num_replayed)[:, None] * (HEADS * DIM) + own_columns
            tl.store(read + place, result, in_values & (index >= num_replayed)[:, None])
        slot = tl.load(snapshot + 1, is_stored, 0).to(tl.int64)
        tl.store(tile + slot * (HEADS * KEY_DIM * DIM), state, in_tile & is_stored)
        done = stop


@triton.jit
def _load_unit(pointers, inside):
    heads = tl.load(pointers, inside, 0.0).to(tl.float32)
    return heads * tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) + _UNIT_EPS)


@triton.jit
def _softplus(x):
    """The slow decays come from tiny results, which log(1 + small) would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _advance(state, queries, keys, values, strengths, log_decays, PRECISION: tl.constexpr):
    """The matrix after a chunk, and what each of its queries reads."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    sums, total = tl.cumsum(log_decays, 0), tl.sum(log_decays)
    between = tl.exp(tl.where(i >= j, sums[:, None] - sums[None, :], -float("inf")))
    since_start, until_end = tl.exp(sums)[:, None], tl.exp(total - sums)[:, None]

    products = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
    inverse = _invert(tl.where(i > j, strengths[:, None] * products * between, 0.0), PRECISION)
    recalled = since_start * tl.dot(keys, state, input_precision=PRECISION)
    errors = strengths[:, None] * (values.to(tl.float32) - recalled)
    updates = tl.dot(inverse, errors, input_precision=PRECISION)

    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * between
    result = since_start * tl.dot(queries, state, input_precision=PRECISION)
    result += tl.dot(scores, updates, input_precision=PRECISION)
    written = tl.dot(tl.trans(keys), until_end * updates, input_precision=PRECISION)
    return tl.exp(total) * state + written, result


@triton.jit
def _invert(lower, PRECISION: tl.constexpr):
    """The inverse of I + `lower`, from those of ever larger blocks on its diagonal.

    A power series takes as few products, but its terms are huge where the keys are alike.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _norm_and_gate(
    read, gates, scale, out, eps, QKVZ: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
):
    token, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside, offsets = columns < DIM, (token * tl.num_programs(1) + head) * DIM + columns
    values = tl.load(read + offsets, inside, 0.0)
    gate = tl.load(gates + token * QKVZ + head * DIM + columns, inside, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / DIM + eps)
    normed *= tl.load(scale + columns, inside, 0.0)
    tl.store(out + offsets, normed * gate * tl.sigmoid(gate), inside)
