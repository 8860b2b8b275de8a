"""Causal attention over paged KV in plain torch, for a packed batch of sequences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eyrie.models.attention import QKV, Span
from eyrie.models.backends.reference.rope import apply_rope
from eyrie.models.kv_cache import AttentionRange, PagedKV
from eyrie.models.rope import mrope_positions


@dataclass(frozen=True)
class _Group:
    """Spans of one length and of similar context lengths, which are attended in one call."""

    tokens: Tensor  # [spans * length], indices into the packed batch
    context: Tensor  # [spans * context], slots
    mask: Tensor  # [spans, 1, length, context], added to the scores


class ReferenceAttentionMetadata:
    """Attends by gathering each context out of its pages."""

    def __init__(self, kv: PagedKV, spans: Sequence[Span]) -> None:
        self.kv, self._device_config, self._page_size = kv, kv.device_config, kv.page_size
        positions = [mrope_positions(span.start, span.end, span.grids) for span in spans]
        slots = [self._slots(span, np.arange(span.start, span.end)) for span in spans]
        self.positions = self._device_config.indices(np.concatenate(positions))
        self._new_slots = self._device_config.indices(np.concatenate(slots))
        self._groups_for = {
            each: self._groups(spans, each) for each in {*kv.attention_ranges.values()}
        }

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        pool, groups = self.kv.pools[layer], self._groups_for[self.kv.attention_ranges[layer]]
        queries, keys_values = apply_rope(qkv)
        pool.index_copy_(0, self._new_slots, keys_values)
        if len(groups) == 1:
            return _attend_group(pool, groups[0], queries)
        attended = queries.new_empty(queries.shape).flatten(1)
        for group in groups:
            attended[group.tokens] = _attend_group(pool, group, queries[group.tokens])
        return attended

    def _slots(self, span: Span, positions: np.ndarray) -> np.ndarray:
        page, within = np.divmod(positions, self._page_size)
        slots: np.ndarray = np.asarray(span.pages)[page] * self._page_size + within
        return slots

    def _groups(self, spans: Sequence[Span], attention_range: AttentionRange) -> list[_Group]:
        buckets = defaultdict(list)
        for span, offset in zip(spans, accumulate([0, *(s.length for s in spans)]), strict=False):
            earliest = _earliest_keys(span, attention_range)
            # Bucket the contexts within a factor of two, so that padding at most doubles the work.
            size = int(span.end - earliest[0]).bit_length()
            buckets[span.length, size].append((span, offset, earliest))
        return [self._group(members) for members in buckets.values()]

    def _group(self, members: list[tuple[Span, int, np.ndarray]]) -> _Group:
        context_len = max(span.end - earliest[0] for span, _, earliest in members)
        tokens, context, is_visible = [], [], []
        for span, offset, earliest in members:
            keys, queries = earliest[0] + np.arange(context_len), np.arange(span.start, span.end)
            tokens.append(offset + np.arange(span.length))
            # Padding repeats the span's last slot: an unwritten one might hold a NaN.
            context.append(self._slots(span, np.minimum(keys, span.end - 1)))
            is_visible.append((earliest[:, None] <= keys) & (keys <= queries[:, None]))
        mask = np.where(np.stack(is_visible)[:, None], 0.0, -np.inf)
        return _Group(
            self._device_config.indices(np.concatenate(tokens)),
            self._device_config.indices(np.concatenate(context)),
            self._device_config.send(torch.from_numpy(mask).to(self._device_config.dtype)),
        )


def _earliest_keys(span: Span, attention_range: AttentionRange) -> np.ndarray:
    """For each token of the span, the first position that it attends to."""
    queries = np.arange(span.start, span.end)
    if attention_range.window:
        return np.maximum(0, queries - span.window_lag - attention_range.window + 1)
    return (
        queries - queries % attention_range.block
        if attention_range.block
        else np.zeros_like(queries)
    )


def _attend_group(pool: Tensor, group: _Group, queries: Tensor) -> Tensor:
    num_spans, _, length, context_len = group.mask.shape
    head_dim = queries.shape[-1]
    context = pool.index_select(0, group.context).view(num_spans, context_len, -1, head_dim)
    keys, values = context.transpose(1, 2).chunk(2, 1)
    queries = queries.view(num_spans, length, -1, head_dim).transpose(1, 2)
    attended = F.scaled_dot_product_attention(queries, keys, values, group.mask, enable_gqa=True)
    return attended.transpose(1, 2).reshape(num_spans * length, -1)
