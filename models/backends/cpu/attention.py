"""Describes a batch to `attention.h`, which reads each context straight from its pages."""

from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from eyrie.models.attention import QKV, AttentionInputs, HeadNorms, Span, list_conv_slots
from eyrie.models.backends.cpu import abi
from eyrie.models.backends.cpu.abi import Batch, Cache, address, library, tile_queries
from eyrie.models.backends.cpu.linear import WEIGHT_DTYPES
from eyrie.models.kv_cache import PagedKV
from eyrie.models.rope import CosSin, mrope_positions


def make_batch(spans: Sequence[Span], queries_per_kv: int, num_pages: int, page_size: int) -> Batch:
    table, tiles, num_tokens, first_page = array("i"), array("i"), 0, 0
    for number, span in enumerate(spans):
        if not 0 <= span.start < span.end <= len(span.pages) * page_size:
            raise ValueError(f"tokens {span.start} to {span.end} are outside their pages")
        table.extend((num_tokens, span.length, span.start, first_page, span.window_lag))
        for first_query in range(0, span.length * queries_per_kv, tile_queries()):
            tiles.extend((number, first_query))
        num_tokens, first_page = num_tokens + span.length, first_page + len(span.pages)
    pages = np.concatenate([span.pages for span in spans], dtype=np.int32)
    if pages.view(np.uint32).max() >= num_pages:  # as unsigned, a negative page is too high
        raise ValueError(f"a page is outside the pool of {num_pages}")
    addresses = table.buffer_info()[0], tiles.buffer_info()[0], pages.ctypes.data
    batch = Batch(*addresses, len(spans), len(tiles) // 2, num_tokens)
    batch.arrays = table, tiles, pages  # they must live as long as the struct that points to them
    if any(span.bidirectional for span in spans):
        batch.latest_keys_array = np.concatenate([span.latest_keys() for span in spans])
        batch.latest_keys = batch.latest_keys_array.ctypes.data
    return batch


def cache_struct(kv: PagedKV, layer: int, scale: float | None = None) -> Cache:
    pool, (window, block) = kv.pools[layer], kv.attention_ranges[layer]
    elements = address(pool[0], *pool.shape[1:], dtype=pool.dtype), WEIGHT_DTYPES.index(pool.dtype)
    pages = *elements, kv.page_size * pool.stride(0), kv.page_size
    scale = scale or kv.heads.head_dim**-0.5
    mask = window or 0, block or 0, layer in kv.bidirectional_layers
    return Cache(*pages, *kv.heads, kv.latent_size, *mask, scale)


def norms_struct(norms: HeadNorms | None, head_dim: int) -> abi.HeadNormParams:
    if not norms:
        return abi.HeadNormParams()
    scales = (address(scale, head_dim) for scale in (norms.query_scale, norms.key_scale))
    value_scale = None if norms.value_scale is None else address(norms.value_scale, head_dim)
    return abi.HeadNormParams(*scales, norms.eps, value_scale)


def cos_sin_struct(cos_sin: CosSin, *shape: int) -> abi.CosSinBuffers:
    return abi.CosSinBuffers(address(cos_sin[0], *shape), address(cos_sin[1], *shape))


class CpuAttentionMetadata:
    """The C kernels order each page by head, so no other backend can read their pools."""

    def __init__(self, kv: PagedKV, spans: Sequence[Span]) -> None:
        self.kv, self._spans = kv, spans
        self.batch = make_batch(spans, kv.heads.queries_per_kv, kv.num_pages, kv.page_size)
        self.shape = self.batch.num_tokens, kv.heads.num_qkv_heads, kv.heads.head_dim
        positions = [mrope_positions(span.start, span.end, span.grids) for span in spans]
        self.positions = kv.device_config.indices(np.concatenate(positions))

    @cached_property
    def conv_slots(self) -> Tensor:
        return self.kv.device_config.indices(list_conv_slots(self.kv, self._spans))

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        """The kernel rotates `qkv.heads` in place."""
        num_heads, _, head_dim = self.kv.heads
        assert qkv.num_query_heads == num_heads
        out = qkv.heads.new_empty(self.batch.num_tokens, num_heads * head_dim)
        library().rope_and_attend(*self._rope_arguments(layer, qkv), out.data_ptr())
        return out

    def rope_and_store(self, layer: int, qkv: QKV) -> None:
        library().rope_and_store(*self._rope_arguments(layer, qkv))

    def store_and_attend(self, layer: int, inputs: AttentionInputs) -> Tensor:
        (num_heads, num_kv_heads, head_dim), count = self.kv.heads, self.batch.num_tokens
        queries, keys = inputs.queries.contiguous(), inputs.keys.contiguous()
        values = keys if inputs.values is None else inputs.values.contiguous()
        bias = abi.RelativeBias()
        if (rows := inputs.relative_bias) is not None:
            bias = abi.RelativeBias(address(rows, count, num_heads, rows.shape[2]), rows.shape[2])
        out = queries.new_empty(count, num_heads * self.kv.value_dim)
        library().store_and_attend(
            *(cache_struct(self.kv, layer, inputs.scale), self.batch, bias),
            address(queries, count, num_heads, head_dim),
            *(address(part, count, num_kv_heads, head_dim) for part in (keys, values)),
            out.data_ptr(),
        )
        return out

    def _rope_arguments(self, layer: int, qkv: QKV) -> tuple[object, ...]:
        cache, (_, num_kv_heads, head_dim) = cache_struct(self.kv, layer, qkv.scale), self.kv.heads
        cache.num_heads, cache.is_shared = qkv.num_query_heads, not qkv.head_shape.num_kv_heads
        num_heads = cache.num_heads + (0 if cache.is_shared else 2 * num_kv_heads)
        shape = self.batch.num_tokens, num_heads, head_dim
        cos_sin, heads = cos_sin_struct(qkv.cos_sin, *shape), address(qkv.heads, *shape)
        return cache, self.batch, norms_struct(qkv.norms, head_dim), cos_sin, heads
