"""Attention over paged KV in plain torch, for a packed batch of sequences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.attention import QKV, AttentionInputs, Span, list_conv_slots, list_slots
from eyrie.models.backends.reference.rope import apply_rope
from eyrie.models.kv_cache import AttentionRange, PagedKV
from eyrie.models.rope import mrope_positions


@dataclass(frozen=True)
class _Group:
    """Spans of one length and of similar context lengths, which are attended in one call."""

    tokens: Tensor  # [spans * length], indices into the packed batch
    context: Tensor  # [spans * context], slots
    mask: Tensor  # [spans, 1, length, context], added to the scores
    query_offsets: Tensor  # [spans, length], each token's place in its context


class ReferenceAttentionMetadata:
    """Attends by gathering each context out of its pages."""

    def __init__(self, kv: PagedKV, spans: Sequence[Span]) -> None:
        self.kv, self._device_config, self._page_size = kv, kv.device_config, kv.page_size
        self._spans = spans
        positions = [mrope_positions(span.start, span.end, span.grids) for span in spans]
        self.positions = self._device_config.indices(np.concatenate(positions))
        self._new_slots = self._device_config.indices(list_slots(spans, kv.page_size))
        self._groups_for = {each: self._groups(*each) for each in {*map(self._mask_of, kv.pools)}}

    @cached_property
    def conv_slots(self) -> Tensor:
        return self._device_config.indices(list_conv_slots(self.kv, self._spans))

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        queries, keys_values = apply_rope(qkv)
        keys, values = keys_values.chunk(2, 1)
        scale = qkv.scale or self.kv.heads.head_dim**-0.5
        return self.store_and_attend(layer, AttentionInputs(queries, keys, values, scale))

    def rope_and_store(self, layer: int, qkv: QKV) -> None:
        self._store(layer, apply_rope(qkv)[1])

    def store_and_attend(self, layer: int, inputs: AttentionInputs) -> Tensor:
        queries, keys, values, _, _ = inputs
        stored = keys if values is None else torch.cat([keys, values], 1)
        if stored.numel():
            self._store(layer, stored)
        attended = queries.new_empty(len(queries), self.kv.heads.num_heads * self.kv.value_dim)
        for group in self._groups_for[self._mask_of(layer)]:
            attended[group.tokens] = self._attend_group(layer, group, inputs)
        return attended

    def _store(self, layer: int, heads: Tensor) -> None:
        pool, (key_scale, value_scale) = self.kv.pools[layer], self.kv.scales[layer]
        if pool.dtype != heads.dtype:
            limit = torch.finfo(pool.dtype).max
            scaled = _scale(heads, 1 / key_scale, 1 / value_scale)
            heads = scaled.clamp(-limit, limit).to(pool.dtype)
        _indexable(pool).index_copy_(0, self._new_slots, _indexable(heads))

    def _load(self, layer: int, slots: Tensor) -> Tensor:
        pool, dtype = self.kv.pools[layer], self._device_config.dtype
        if pool.dtype == dtype:
            return pool.index_select(0, slots)
        heads = _indexable(pool).index_select(0, slots).view(pool.dtype)
        return _scale(heads, *self.kv.scales[layer]).to(dtype)

    def _attend_group(self, layer: int, group: _Group, inputs: AttentionInputs) -> Tensor:
        (num_spans, _, length, context_len), mask = group.mask.shape, group.mask
        context = self._load(layer, group.context)
        context = context.unflatten(0, (num_spans, context_len)).transpose(1, 2)
        keys, values = (context, context) if self.kv.latent_size else context.chunk(2, 1)
        queries = inputs.queries[group.tokens].unflatten(0, (num_spans, length)).transpose(1, 2)
        if inputs.relative_bias is not None:
            mask = mask + _bias_by_key(inputs.relative_bias, group)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=inputs.scale, enable_gqa=True
        )
        return attended[..., : self.kv.value_dim].transpose(1, 2).reshape(num_spans * length, -1)

    def _mask_of(self, layer: int) -> tuple[AttentionRange, bool]:
        return self.kv.attention_ranges[layer], layer in self.kv.bidirectional_layers

    def _groups(self, attention_range: AttentionRange, is_bidirectional: bool) -> list[_Group]:
        buckets, spans = defaultdict(list), self._spans
        for span, offset in zip(spans, accumulate([0, *(s.length for s in spans)]), strict=False):
            earliest = _earliest_keys(span, attention_range)
            # Bucket the contexts within a factor of two, so that padding at most doubles the work.
            size = int(span.end - earliest[0]).bit_length()
            buckets[span.length, size].append((span, offset, earliest))
        return [self._group(members, is_bidirectional) for members in buckets.values()]

    def _group(self, members: list[tuple[Span, int, np.ndarray]], is_bidirectional: bool) -> _Group:
        context_len = max(span.end - earliest[0] for span, _, earliest in members)
        tokens, context, query_offsets, is_visible = [], [], [], []
        for span, offset, earliest in members:
            keys, queries = earliest[0] + np.arange(context_len), np.arange(span.start, span.end)
            tokens.append(offset + np.arange(span.length))
            # Padding repeats the span's last slot: an unwritten one might hold a NaN.
            context.append(span.slots(np.minimum(keys, span.end - 1), self._page_size))
            query_offsets.append(queries - earliest[0])
            latest = span.latest_keys() if is_bidirectional else queries
            is_visible.append((earliest[:, None] <= keys) & (keys <= latest[:, None]))
        mask = np.where(np.stack(is_visible)[:, None], 0.0, -np.inf)
        return _Group(
            self._device_config.indices(np.concatenate(tokens)),
            self._device_config.indices(np.concatenate(context)),
            self._device_config.send(torch.from_numpy(mask).to(self._device_config.dtype)),
            self._device_config.indices(np.stack(query_offsets)),
        )


def _indexable(heads: Tensor) -> Tensor:
    """torch cannot scatter FP8, so it is given the bytes."""
    return heads.view(torch.uint8) if heads.itemsize == 1 else heads


def _scale(heads: Tensor, key_factor: float, value_factor: float) -> Tensor:
    """`heads` is [tokens, k + v heads, head_dim]. The result is in float32."""
    if key_factor == value_factor:
        return heads.float() * key_factor
    keys, values = heads.float().chunk(2, 1)
    return torch.cat([keys * key_factor, values * value_factor], 1)


def _earliest_keys(span: Span, attention_range: AttentionRange) -> np.ndarray:
    """For each token of the span, the first position that it attends to."""
    queries = np.arange(span.start, span.end)
    if attention_range.window:
        if span.window_lag:
            queries[:] = span.start - span.window_lag
        earliest: np.ndarray = np.maximum(0, queries - attention_range.window + 1)
        return earliest
    return (
        queries - queries % attention_range.block
        if attention_range.block
        else np.zeros_like(queries)
    )


def _bias_by_key(by_distance: Tensor, group: _Group) -> Tensor:
    """From [tokens, heads, extent] to [spans, heads, length, context]."""
    _, num_heads, extent = by_distance.shape
    own = F.pad(by_distance[group.tokens], (0, 1)).view(*group.query_offsets.shape, num_heads, -1)
    keys = torch.arange(group.mask.shape[-1], device=own.device)
    distances = group.query_offsets[:, None, :, None] - keys
    distances = distances.where(distances >= 0, extent).clamp(max=extent)
    return own.transpose(1, 2).gather(-1, distances.expand(-1, num_heads, -1, -1))
