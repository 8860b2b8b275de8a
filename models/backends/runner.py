"""Chooses how a step over paged KV is run: in plain torch, in C or through Triton."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from eyrie.models.backends.cpu.attention import Paging
from eyrie.models.backends.reference.attention import Gathering
from eyrie.models.kv_cache import PagedKV, Span, Step


class Runner(Protocol):
    def __call__(self, passes: Sequence[Sequence[Span]], *inputs: Tensor) -> Sequence[Tensor]:
        """The step gets a packing for each pass. Its inputs and outputs have a row a token."""


def make_runner(step: Step, kv: PagedKV, can_record: bool = True) -> Runner:
    if kv.placement.fuse:
        from eyrie.models.backends.triton.cuda_graphs import FusedRunner

        return FusedRunner(step, kv, can_record)
    packing = Paging if kv.placement.is_native else Gathering
    return lambda passes, *inputs: step([packing(kv, spans) for spans in passes], *inputs)
