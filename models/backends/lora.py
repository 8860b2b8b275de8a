"""What LoRA adapters ask of a backend. Adapters are numbered from 1, and 0 is the base model."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

_Linear = Callable[[Tensor], Tensor]


class LoraUpdate(NamedTuple):
    """One adapter's change to consecutive outputs of a linear layer, which may fuse many modules.

    They become gains * (W x + scale * B A x) + bias.
    """

    start: int
    a: Tensor  # [rank, in]
    b: Tensor  # [outputs, rank], in the type of `a`
    scale: float
    gains: Tensor | None = None  # DoRA's: float32 [outputs]

    @property
    def outputs(self) -> slice:
        return slice(self.start, self.start + len(self.b))


LoraUpdates = Mapping[int, Sequence[LoraUpdate]]  # of one linear layer, by adapter
LoraRun = tuple[int, int]  # an adapter, and the number of consecutive rows that use it


class LoraKernels(Protocol):
    """All the adapted layers of one worker. They share the choice of each row's adapter."""

    def adapt(self, linear: _Linear, bias: Tensor | None, updates: LoraUpdates) -> _Linear:
        """`linear` is one of this backend's, and adds `bias`."""

    def select(self, runs: Sequence[LoraRun]) -> None:
        """It holds until the next call. The last run also takes any further rows."""


def list_lora_ids(runs: Sequence[LoraRun]) -> np.ndarray:
    """int32 [rows]."""
    lora_ids, lengths = zip(*runs, strict=True)
    return np.repeat(np.array(lora_ids, np.int32), lengths)
