"""Runs a forward pass through the Triton kernels, from a CUDA graph if the batch fits one.

Launching a pass's hundreds of kernels takes longer than a small batch takes to run. So the pass is
captured once for each of a few padded sizes, and reads its inputs from fixed buffers.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from eyrie.models.attention import CacheAccess, Span
from eyrie.models.backends.interface import ForwardPass
from eyrie.models.backends.triton.attention import (
    TritonAttentionMetadata,
    metadata_length,
    pack_metadata,
)
from eyrie.models.device import PADDED_SIZES, DeviceConfig
from eyrie.models.kv_cache import PagedKV

_MAX_PAGES = 2**16  # a batch with more pages is slow enough to hide its kernel launches
_Run = Callable[[], Sequence[Tensor]]


class TritonRunner:
    """A `Runner`. To be captured, its forward pass must never wait for the GPU."""

    def __init__(
        self, forward: ForwardPass, device_config: DeviceConfig, can_capture: bool
    ) -> None:
        self._forward, self._device_config = forward, device_config
        self._sizes = PADDED_SIZES if can_capture and device_config.cuda_graphs else ()
        self._graphs: dict[tuple[int, int], _CapturedGraph] = {}
        self._capturer = GraphCapturer(device_config.device) if device_config.is_cuda else None

    @torch.inference_mode()
    def __call__(self, accesses: Sequence[CacheAccess], *inputs: Tensor) -> Sequence[Tensor]:
        count = len(inputs[0])
        size = next((size for size in self._sizes if size >= count), None)
        num_pages = max((sum(len(s.pages) for s in each.spans) for each in accesses), default=0)
        if size is None or num_pages > _MAX_PAGES:
            return self._forward([self._upload(access, count) for access in accesses], *inputs)
        if (key := (size, len(accesses))) not in self._graphs:
            caches = [access.kv for access in accesses]
            self._graphs[key] = _CapturedGraph(self._forward, caches, size, inputs, self._capturer)
        return self._graphs[key]([access.spans for access in accesses], inputs)

    def _upload(self, access: CacheAccess, size: int) -> TritonAttentionMetadata:
        packed = torch.from_numpy(pack_metadata(*access, size))
        return TritonAttentionMetadata(access.kv, self._device_config.send(packed), size)


class _CapturedGraph:
    def __init__(
        self,
        forward: ForwardPass,
        caches: Sequence[PagedKV],
        size: int,
        example_inputs: Sequence[Tensor],
        capturer: "GraphCapturer | None",
    ) -> None:
        self._size = size
        self._inputs = [each.new_zeros(size, *each.shape[1:]) for each in example_inputs]
        zeros = partial(self._inputs[0].new_zeros, dtype=torch.int32)
        self._buffers = [(kv, zeros(metadata_length(kv, size, _MAX_PAGES))) for kv in caches]
        self._fill([[]] * len(caches))  # all padding, so that capturing stores no KV
        metadata = [TritonAttentionMetadata(kv, buffer, size) for kv, buffer in self._buffers]
        run = partial(forward, metadata, *self._inputs)
        self._replay = capturer.capture(run) if capturer else run

    def __call__(self, spans: Sequence[Sequence[Span]], inputs: Sequence[Tensor]) -> list[Tensor]:
        count = len(inputs[0])
        self._fill(spans)
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[:count] = given
        # The outputs are copied, because the next replay of any graph may overwrite them.
        return [output[:count].clone() for output in self._replay()]

    def _fill(self, spans_by_access: Sequence[Sequence[Span]]) -> None:
        for (kv, buffer), spans in zip(self._buffers, spans_by_access, strict=True):
            packed = torch.from_numpy(pack_metadata(kv, spans, self._size))
            buffer[: len(packed)].copy_(kv.device_config.pin(packed), non_blocking=True)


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
