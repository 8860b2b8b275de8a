"""Divides a batch's attention among the programs of a GPU.

A *tile* is a few consecutive tokens of a span. A program takes one, with a group of query heads
that share a KV head. Short spans are bound by reading their context and long ones by arithmetic, so
each kind has its own size of tile and its own launch. A tile with a large share of its launch's
keys is cut into *splits*, whose partial results are then merged.

The launches depend only on the batch's size, so a CUDA graph can hold them.
"""

import math
from typing import NamedTuple

import numpy as np

from eyrie.models.kv_cache import PagedKV


class Tiling(NamedTuple):
    """A launch's parameters, for heads of up to `_USUAL_HEAD_BYTES`."""

    rows: int  # of a tile: its tokens times the grouped heads
    keys: int  # in each turn of the kernel's loop
    num_warps: int
    num_stages: int
    programs_per_sm: int  # splits fill the GPU up to this; with 0, nothing is split
    min_split_keys: int


# The page ids and then the KV are loaded in turn, so two blocks in flight take five stages. A
# multiprocessor then holds 3 programs on an H100, 2 on an A100 and 1 on an L4: 6 is whole waves.
DECODE = Tiling(rows=16, keys=64, num_warps=4, num_stages=5, programs_per_sm=6, min_split_keys=128)
PREFILL = Tiling(128, keys=64, num_warps=8, num_stages=3, programs_per_sm=2, min_split_keys=512)

_USUAL_HEAD_BYTES = 256  # wider heads get smaller tiles, to fit in shared memory
_MAX_GROUP = 16
_TYPICAL_SPAN = 4  # a token and its drafts


class Launch(NamedTuple):
    tiling: Tiling
    group: int  # query heads in a program
    lengths: range  # of the spans that it takes
    max_tiles: int
    max_splits: int  # of all the tiles that are split, together

    @property
    def tile_tokens(self) -> int:
        return self.tiling.rows // self.group

    @property
    def num_entries(self) -> int:
        return self.max_tiles + self.max_splits - 1

    @property
    def num_parts(self) -> int:
        """Room for the partial results, of which a token has one for each split of its tile."""
        return self.max_splits * min(self.tile_tokens, self.lengths[-1])


class SpanTable(NamedTuple):
    """Each array has an element for each span."""

    first_token: np.ndarray  # in the packed batch
    length: np.ndarray
    start: np.ndarray
    first_page: np.ndarray  # where its page 0 is, or would be, in the batch's pages
    window_lag: np.ndarray
    first_key: np.ndarray  # the earliest position that any layer attends to


class Entry(NamedTuple):
    """One split of a tile, in the kernel's work table. An entry with no tokens is padding."""

    first_token: np.ndarray
    num_tokens: np.ndarray
    position: np.ndarray  # of the first token
    first_page: np.ndarray
    window_lag: np.ndarray
    num_splits: np.ndarray
    first_part: np.ndarray  # its token t's result is part `first_part + t * num_splits + split`
    split: np.ndarray


def block_for(size: int) -> int:
    """The least size of a Triton matmul's operand that holds this many elements."""
    return max(16, 1 << (size - 1).bit_length())


def choose_launches(kv: PagedKV, size: int) -> list[Launch]:
    """For any batch of up to `size` tokens."""
    heads, device_config = kv.heads, kv.device_config
    group = heads.queries_per_kv
    if group > _MAX_GROUP:
        group = math.gcd(group, _MAX_GROUP)

    def launch(tiling: Tiling, lengths: range, max_tiles: int) -> Launch:
        num_programs = tiling.programs_per_sm * device_config.num_multiprocessors
        max_splits = max(1, num_programs * group // heads.num_heads)
        return Launch(tiling, group, lengths, max_tiles, max_splits)

    widening = -(-block_for(kv.value_dim) * device_config.dtype.itemsize // _USUAL_HEAD_BYTES)
    if widening > 2 or heads.head_dim * device_config.dtype.itemsize > 2 * _USUAL_HEAD_BYTES:
        # A program has room for only a few queries, and for one block of keys.
        rows = 64 // device_config.dtype.itemsize
        tiling = DECODE._replace(rows=rows, keys=16, num_warps=8, num_stages=2)
        return [launch(tiling, range(1, size + 1), size)]

    prefill = PREFILL._replace(rows=PREFILL.rows // widening, keys=PREFILL.keys // widening)
    rows = max(DECODE.rows, min(block_for(group * _TYPICAL_SPAN), prefill.rows // 2))
    decode = DECODE._replace(rows=rows, keys=DECODE.keys // widening)
    tile_tokens = prefill.rows // group
    longest = min(tile_tokens // 2, size)  # a longer span fills over half of a large tile
    launches = [launch(decode, range(1, longest + 1), size)]
    if longest < size:
        max_tiles = size // tile_tokens + size // (longest + 1)
        launches.append(launch(prefill, range(longest + 1, size + 1), max_tiles))
    return launches


def plan_launch(
    launch: Launch, spans: SpanTable, first_part: int, entries: np.ndarray, merges: np.ndarray
) -> None:
    """Fill in the launch's `entries`, and its tokens' `merges`: a first part and their number."""
    step, lengths = launch.tile_tokens, launch.lengths
    is_own = (lengths.start <= spans.length) & (spans.length < lengths.stop)
    if not is_own.any():
        return
    span, number = enumerate_runs(is_own * -(-spans.length // step))  # for each tile
    own, offset = SpanTable(*(column[span] for column in spans)), number * step
    first_token, position = own.first_token + offset, own.start + offset
    num_tokens = np.minimum(own.length - offset, step)
    window_lag = np.where(own.window_lag, own.window_lag + offset, 0)

    num_keys = position + num_tokens - own.first_key
    share = launch.max_splits * num_keys // num_keys.sum()
    num_splits = np.maximum(1, np.minimum(share, num_keys // launch.tiling.min_split_keys))
    num_parts = (num_splits > 1) * num_splits * num_tokens
    first_parts = first_part + num_parts.cumsum() - num_parts

    tile, split = enumerate_runs(num_splits)
    tiles = first_token, num_tokens, position, own.first_page, window_lag, num_splits, first_parts
    entries[: len(tile)] = np.transpose(Entry._make([*(each[tile] for each in tiles), split]))
    tile, token = enumerate_runs(num_tokens)
    own_parts = first_parts[tile] + token * num_splits[tile]
    merges[first_token[tile] + token] = np.transpose([own_parts, num_splits[tile]])


def enumerate_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive runs of these lengths, each element's run and its place in that run."""
    run = np.arange(len(lengths)).repeat(lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]
