"""What an attention layer and a backend exchange about a packed batch of sequences."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from eyrie.models.kv_cache import PagedKV
from eyrie.models.rope import CosSin, Grid, Rope


class Span(NamedTuple):
    """Consecutive tokens of one sequence. The KV of the tokens before `start` is in its pages."""

    start: int
    length: int
    pages: Sequence[int]
    grids: Sequence[Grid] = ()
    window_lag: int = 0  # the sliding window starts where it would for a token this much earlier

    @property
    def end(self) -> int:
        return self.start + self.length


class CacheAccess(NamedTuple):
    """A batch's spans, with their pages in one cache."""

    kv: PagedKV
    spans: Sequence[Span]


class HeadNorms(NamedTuple):
    """RMSNorm of each query head and each key head (QK-norm)."""

    query_scale: Tensor
    key_scale: Tensor
    eps: float


class QKV(NamedTuple):
    """The output of the fused QKV projection, with the norms and rotation still to be applied."""

    heads: Tensor  # [tokens, q + k + v heads, head_dim]
    num_query_heads: int
    norms: HeadNorms | None
    cos_sin: CosSin


class AttentionMetadata(Protocol):
    """A `CacheAccess` in the form that a backend's kernels read. Its layers all share it."""

    kv: PagedKV
    positions: Tensor  # [tokens, axes], for RoPE

    def attend(self, layer: int, qkv: QKV) -> Tensor:
        """Store the new keys and values, and attend. Returns [tokens, heads * head_dim]."""


class ForwardContext:
    """What the layers share during one forward pass.

    Make it inside the pass: a CUDA graph must include the computation of the cosines and sines.
    """

    def __init__(self, *metadata: AttentionMetadata) -> None:
        self.metadata = {layer: each for each in metadata for layer in each.kv.pools}
        self._positions = metadata[0].positions
        self._cos_sin: dict[Rope, CosSin] = {}

    def cos_sin(self, rope: Rope) -> CosSin:
        if rope not in self._cos_sin:
            self._cos_sin[rope] = rope(self._positions)
        return self._cos_sin[rope]
