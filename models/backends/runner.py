"""Chooses how a step over paged KV is run: in plain torch, in C or through Triton."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from eyrie.models.backends.cpu.attention import CpuAttentionMetadata
from eyrie.models.backends.reference.attention import ReferenceAttentionMetadata
from eyrie.models.kv_cache import PagedKV, Span, Step


class Runner(Protocol):
    def __call__(self, passes: Sequence[Sequence[Span]], *inputs: Tensor) -> Sequence[Tensor]:
        """The step gets a packing for each pass. Its inputs and outputs have a row a token."""


def make_runner(step: Step, kv: PagedKV, can_capture: bool = True) -> Runner:
    if kv.device_config.fuse:
        from eyrie.models.backends.triton.cuda_graphs import TritonRunner

        return TritonRunner(step, kv, can_capture)
    packing = CpuAttentionMetadata if kv.device_config.is_native else ReferenceAttentionMetadata
    return lambda passes, *inputs: step([packing(kv, spans) for spans in passes], *inputs)
