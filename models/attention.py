"""What an attention layer and a backend exchange about a packed batch of sequences."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from eyrie.models.kv_cache import HeadShape, PagedKV
from eyrie.models.recurrence import StateMetadata
from eyrie.models.rope import CosSin, Grid, Rope


class Span(NamedTuple):
    """Consecutive tokens of one sequence. The KV of the tokens before `start` is in its pages."""

    start: int
    length: int
    pages: Sequence[int]
    grids: Sequence[Grid] = ()
    # If not zero, every token's window starts where that of position `start - window_lag` does.
    window_lag: int = 0
    # Disjoint (start, stop) ranges of positions, none of which ends after the span. In a layer that
    # `is_bidirectional`, a token also sees the rest of its range. Its window starts where it did.
    bidirectional: Sequence[tuple[int, int]] = ()
    lora_id: int = 0  # of its adapter, or 0 for the base model

    @property
    def end(self) -> int:
        return self.start + self.length

    def shifted(self, count: int) -> Self:
        """The span this many positions later. A window that lags stays where it is."""
        lag = self.window_lag and self.window_lag + count
        return self._replace(start=self.start + count, window_lag=lag)

    def slots(self, positions: np.ndarray, page_size: int) -> np.ndarray:
        page, within = np.divmod(positions, page_size)
        first = page.min()  # converting the whole table would take long in a long context
        pages = np.asarray(self.pages[first : page.max() + 1])
        slots: np.ndarray = pages[page - first] * page_size + within
        return slots

    def latest_keys(self) -> np.ndarray:
        """For each token, the last position that it attends to in a bidirectional layer."""
        latest = np.arange(self.start, self.end, dtype=np.int32)
        for start, stop in self.bidirectional:
            if stop > self.end:
                raise ValueError(f"the range {start} to {stop} ends after its span, at {self.end}")
            latest[max(start - self.start, 0) : max(stop - self.start, 0)] = stop - 1
        return latest


class CacheAccess(NamedTuple):
    """A batch's spans, with their pages in one cache."""

    kv: PagedKV
    spans: Sequence[Span]
    # For a chain of drafts. The forward pass gets metadata for each step, with the spans `shifted`.
    num_steps: int = 1


class HeadNorms(NamedTuple):
    """RMSNorm of each query head and each key head (QK-norm)."""

    query_scale: Tensor
    key_scale: Tensor
    eps: float
    value_scale: Tensor | None = None  # if the value heads have a norm too


class QKV(NamedTuple):
    """The output of the fused QKV projection, with the norms and rotation still to be applied.

    A layer that reads another's KV has only queries, and stores nothing.
    """

    heads: Tensor  # [tokens, q + k + v heads, head_dim]
    num_query_heads: int
    norms: HeadNorms | None
    cos_sin: CosSin
    scale: float | None = None  # of the scores; by default, one over the root of head_dim

    @property
    def head_shape(self) -> HeadShape:
        _, num_heads, head_dim = self.heads.shape
        return HeadShape(self.num_query_heads, (num_heads - self.num_query_heads) // 2, head_dim)


class AttentionInputs(NamedTuple):
    """Heads that need no more norms or rotation. Each is [tokens, heads, head_dim]."""

    queries: Tensor
    keys: Tensor
    values: Tensor | None  # None in a cache with a `latent_size`
    scale: float
    # [tokens, heads, extent]: element n is added to the scaled score of the key n positions back.
    relative_bias: Tensor | None = None


class AttentionMetadata(Protocol):
    """A `CacheAccess` in the form that a backend's kernels read. Its layers all share it."""

    kv: PagedKV
    positions: Tensor  # [tokens, axes], for RoPE

    @property
    def conv_slots(self) -> Tensor:
        """`list_conv_slots` on the device."""

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        """Norm and rotate the heads, and then do as `store_and_attend` does."""

    def rope_and_store(self, layer: int, qkv: QKV) -> None:
        """Store the keys and values that `attend` would. `qkv` need not have queries."""

    def store_and_attend(self, layer: int, inputs: AttentionInputs) -> Tensor:
        """Store the new keys and values, and attend. Returns [tokens, heads * value_dim]."""


def list_slots(spans: Sequence[Span], page_size: int) -> np.ndarray:
    """[tokens]: each token's own slot."""
    return np.concatenate([s.slots(np.arange(s.start, s.end), page_size) for s in spans])


def list_conv_slots(kv: PagedKV, spans: Sequence[Span]) -> np.ndarray:
    """[tokens, kernel size]: each token's own slot, and then those of the tokens before it."""
    rows = []
    for span in spans:
        positions = np.arange(span.start, span.end)[:, None] - np.arange(kv.conv.kernel_size)
        slots = span.slots(positions.clip(0), kv.page_size)
        rows.append(np.where(positions < 0, kv.zero_slot, slots))
    return np.concatenate(rows)


class ForwardContext:
    """What the layers share during one forward pass.

    Make it inside the pass: a CUDA graph must include the computation of the cosines and sines.
    """

    def __init__(
        self, *metadata: AttentionMetadata | StateMetadata, position_offset: int = 0
    ) -> None:
        """RoPE rotates each token as if it came `position_offset` later."""
        self._position_offset = position_offset
        self.metadata: dict[int, AttentionMetadata] = {}  # by layer
        self.states: dict[int, StateMetadata] = {}
        for each in metadata:
            if isinstance(each, StateMetadata):
                self.states |= dict.fromkeys(each.pool.matrices, each)
            else:
                self.metadata |= dict.fromkeys(each.kv.pools, each)
        self.per_layer_inputs: dict[int, Tensor] = {}  # by layer, in a model that has them
        self._cos_sin: dict[Rope, CosSin] = {}

    def cos_sin(self, rope: Rope) -> CosSin:
        if rope not in self._cos_sin:
            positions, offset = next(iter(self.metadata.values())).positions, self._position_offset
            self._cos_sin[rope] = rope(positions + offset if offset else positions)
        return self._cos_sin[rope]
