"""What a recurrent layer and a backend exchange about a packed batch of sequences."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from eyrie.models.state_cache import StatePool

UNIT_EPS = 1e-6  # under the root, when a query or a key is scaled to unit length


class Snapshot(NamedTuple):
    num_tokens: int  # counted from the span's first replayed token
    slot: int


class StateSpan(NamedTuple):
    """Consecutive tokens of one sequence, and the slots that its state comes from and goes to."""

    length: int
    source: int | None  # None at a sequence's start, where the state is zero
    slot: int  # gets the state before the drafts, and their inputs
    num_replayed: int = 0  # drafts whose inputs are in `source`, and which come before the span
    num_drafts: int = 0  # the span's last tokens
    checkpoints: Sequence[Snapshot] = ()  # in order, and none after a draft

    @property
    def snapshots(self) -> list[Snapshot]:
        """Every state that is stored, in order."""
        num_known = self.num_replayed + self.length - self.num_drafts
        return [*self.checkpoints, Snapshot(num_known, self.slot)]


class StateAccess(NamedTuple):
    """A batch's spans, with their slots in one pool."""

    pool: StatePool
    spans: Sequence[StateSpan]


class DeltaNetParams(NamedTuple):
    """A layer's weights between its projections, in float32."""

    taps: Tensor  # [kernel_size, channels], from the earliest token to the newest
    decay_rates: Tensor  # [value heads]
    decay_biases: Tensor  # [value heads]
    norm_scale: Tensor  # [value_dim]
    eps: float


class StateMetadata(ABC):
    """A `StateAccess` in the form that a backend's kernels read. Its layers all share it."""

    pool: StatePool

    @abstractmethod
    def delta_net(self, layer: int, params: DeltaNetParams, qkvz: Tensor, ba: Tensor) -> Tensor:
        """All that lies between the layer's projections. Returns [tokens, value_size].

        `qkvz` has each token's queries, keys, values and output gates. `ba` has two numbers for
        each value head: all the logits of the write strengths, and then those of the decays.
        """


class PackedSpan(NamedTuple):
    """A `StateSpan` for the kernels. They give a *row* to each token, replayed or not."""

    first_token: int
    length: int
    first_row: int
    source: int  # -1 for None
    num_replayed: int
    num_drafts: int
    first_snapshot: int
    num_snapshots: int


def pack_spans(pool: StatePool, spans: Sequence[StateSpan], size: int) -> np.ndarray:
    """`size` spans, of which the spare ones are zeros, and then all the snapshots."""
    packed: list[int] = []
    snapshots: list[Snapshot] = []
    token = row = 0
    for span in spans:
        own, source = span.snapshots, -1 if span.source is None else span.source
        _check_fits(pool, span)
        counts = span.num_replayed, span.num_drafts, len(snapshots), len(own)
        packed += PackedSpan(token, span.length, row, source, *counts)
        snapshots += own
        token, row = token + span.length, row + span.num_replayed + span.length
    packed += [0] * (size * len(PackedSpan._fields) - len(packed))
    return np.array(packed + [number for each in snapshots for number in each], np.int32)


def count_rows(spans: Sequence[StateSpan]) -> int:
    return sum(span.num_replayed + span.length for span in spans)


def _check_fits(pool: StatePool, span: StateSpan) -> None:
    """The kernels would write outside the pool."""
    counts, slots = zip(*span.snapshots, strict=True)
    has_slots = all(0 <= slot < pool.num_slots for slot in (span.source or 0, *slots))
    has_room = max(span.num_replayed, span.num_drafts) <= pool.max_drafts
    is_ordered = counts[0] > 0 and list(counts) == sorted(counts) and span.num_drafts < span.length
    if not (has_slots and has_room and is_ordered):
        raise ValueError(
            f"{span} does not fit {pool.num_slots} slots with room for {pool.max_drafts} drafts"
        )
