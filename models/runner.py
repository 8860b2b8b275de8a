"""Chooses how a step over paged KV is run: in plain torch, or through the kernels."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from eyrie.models.attention import PagedKV, Span, Step
from eyrie.models.gathering import Gathering


class Runner(Protocol):
    def __call__(self, passes: Sequence[Sequence[Span]], *inputs: Tensor) -> Sequence[Tensor]:
        """The step gets a packing for each pass. Its inputs and outputs have a row a token."""


def make_runner(step: Step, kv: PagedKV, can_record: bool = True) -> Runner:
    if kv.placement.fuse:
        from eyrie.models.replay import FusedRunner

        return FusedRunner(step, kv, can_record)
    return lambda passes, *inputs: step([Gathering(kv, spans) for spans in passes], *inputs)
