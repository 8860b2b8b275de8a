"""Runs a forward pass through the Triton kernels, from a CUDA graph if the batch fits one.

Launching a pass's hundreds of kernels takes longer than a small batch takes to run. So the pass is
captured once for each of a few padded sizes, and reads its inputs from fixed buffers.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyrie.models.attention import CacheAccess
from eyrie.models.backends.interface import Access, ForwardPass
from eyrie.models.backends.triton.attention import MetadataLayout, TritonAttentionMetadata
from eyrie.models.backends.triton.delta_net import TritonStateMetadata, max_packed_length
from eyrie.models.device import PADDED_SIZES, DeviceConfig
from eyrie.models.recurrence import StateAccess, count_rows, pack_spans

_MAX_PAGES = 2**16  # a batch with more pages is slow enough to hide its kernel launches
_MAX_REPLAYED = 1024  # likewise, of drafts in recurrent layers
_Run = Callable[[], Sequence[Tensor]]
_Metadata = TritonAttentionMetadata | TritonStateMetadata


class TritonRunner:
    """A `Runner`. To be captured, its forward pass must never wait for the GPU."""

    def __init__(
        self, forward: ForwardPass, device_config: DeviceConfig, can_capture: bool
    ) -> None:
        self._forward, self._device_config = forward, device_config
        self._sizes = PADDED_SIZES if can_capture and device_config.cuda_graphs else ()
        self._graphs: dict[tuple[int, ...], _CapturedGraph] = {}
        self._capturer = GraphCapturer(device_config.device) if device_config.is_cuda else None

    @torch.inference_mode()
    def __call__(self, accesses: Sequence[Access], *inputs: Tensor) -> Sequence[Tensor]:
        count = len(inputs[0])
        size = next((size for size in self._sizes if size >= count), None)
        if size is None or not all(map(_fits_a_buffer, accesses)):
            metadata = [each for access in accesses for each in self._upload(access, count)]
            return self._forward(metadata, *inputs)
        steps = (access.num_steps if isinstance(access, CacheAccess) else 1 for access in accesses)
        if (key := (size, *steps)) not in self._graphs:
            self._graphs[key] = _CapturedGraph(
                self._forward, accesses, size, inputs, self._device_config, self._capturer
            )
        return self._graphs[key](accesses, inputs)

    def _upload(self, access: Access, count: int) -> Sequence[_Metadata]:
        if isinstance(access, CacheAccess):
            return MetadataLayout(access, count).upload(access.spans)
        size = len(access.spans)
        packed = self._device_config.send(torch.from_numpy(pack_spans(*access, size)))
        return [TritonStateMetadata(access.pool, packed, size, count_rows(access.spans))]


def _fits_a_buffer(access: Access) -> bool:
    if isinstance(access, StateAccess):
        return sum(span.num_replayed for span in access.spans) <= _MAX_REPLAYED
    return sum(len(span.pages) for span in access.spans) <= _MAX_PAGES


class _Buffer(NamedTuple):
    """Room for any batch of one size in an access's cache."""

    array: Tensor
    metadata: Sequence[_Metadata]  # views of the array
    pack: Callable[[Any], np.ndarray]  # takes the access's spans


def _make_buffer(access: Access, size: int, device: torch.device) -> _Buffer:
    zeros = partial(torch.zeros, dtype=torch.int32, device=device)
    if isinstance(access, CacheAccess):
        layout = MetadataLayout(access, size)
        array = zeros(layout.length(_MAX_PAGES))
        return _Buffer(array, layout.view(array), layout.pack)
    pool, array = access.pool, zeros(max_packed_length(access.pool, size))
    num_rows = size + min(size * pool.max_drafts, _MAX_REPLAYED)
    metadata = TritonStateMetadata(pool, array, size, num_rows)
    return _Buffer(array, [metadata], lambda spans: pack_spans(pool, spans, size))


class _CapturedGraph:
    def __init__(
        self,
        forward: ForwardPass,
        example_accesses: Sequence[Access],
        size: int,
        example_inputs: Sequence[Tensor],
        device_config: DeviceConfig,
        capturer: "GraphCapturer | None",
    ) -> None:
        self._device_config = device_config
        self._inputs = [each.new_zeros(size, *each.shape[1:]) for each in example_inputs]
        self._buffers = [
            _make_buffer(each, size, device_config.device) for each in example_accesses
        ]
        # All padding, so that capturing stores no KV and no state.
        self._fill([access._replace(spans=()) for access in example_accesses])
        metadata = [each for buffer in self._buffers for each in buffer.metadata]
        run = partial(forward, metadata, *self._inputs)
        self._replay = capturer.capture(run) if capturer else run

    def __call__(self, accesses: Sequence[Access], inputs: Sequence[Tensor]) -> list[Tensor]:
        count = len(inputs[0])
        if accesses is not self._accesses:  # a drafter may run the same ones for every draft
            self._fill(accesses)
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[:count] = given
        # The outputs are copied, because the next replay of any graph may overwrite them.
        return [output[:count].clone() for output in self._replay()]

    def _fill(self, accesses: Sequence[Access]) -> None:
        self._accesses = accesses
        for buffer, access in zip(self._buffers, accesses, strict=True):
            packed = torch.from_numpy(buffer.pack(access.spans))
            buffer.array[: len(packed)].copy_(self._device_config.pin(packed), non_blocking=True)


class GraphCapturer:
    """Captures CUDA graphs that run one at a time, and so can share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        # The capturer has its own stream, since destroying a graph frees its stream's cuBLAS
        # workspace.
        self._stream, self._scratch = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, run: _Run) -> _Run:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream), ExitStack() as capturing:
            run()  # compiles kernels and lets cuBLAS allocate, neither of which a graph can hold
            if gc.isenabled():  # collecting an old graph during the capture would corrupt this one
                gc.disable()
                capturing.callback(gc.enable)
            graph.capture_begin(self._scratch, capture_error_mode="thread_local")
            capturing.callback(graph.capture_end)
            outputs = run()
        usual.wait_stream(self._stream)

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay
