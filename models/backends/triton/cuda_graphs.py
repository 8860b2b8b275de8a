"""Runs a step through the kernels, and from a CUDA graph where one fits.

Launching a step's hundreds of kernels takes longer than a small batch takes to run. So a step is
recorded once for each of a few padded sizes, reading buffers that stay where they are.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eyrie.models.backends.triton.attention import (
    TritonAttentionMetadata,
    metadata_length,
    pack_metadata,
)
from eyrie.models.device import PADDED_SIZES
from eyrie.models.kv_cache import PagedKV, Span, Step

_MOST_PAGES = 2**16  # a batch that names more is slow enough to hide its launches

_Run = Callable[[], Sequence[Tensor]]


class TritonRunner:
    """A `Runner`. To be recorded, its step must never wait for the device."""

    def __init__(self, step: Step, kv: PagedKV, can_capture: bool) -> None:
        self._step, self._kv = step, kv
        self._sizes = PADDED_SIZES if can_capture and kv.device_config.replay else ()
        self._graphs: dict[tuple[int, int], _CapturedGraph] = {}
        self._capturer = (
            GraphCapturer(kv.device_config.device) if kv.device_config.is_cuda else None
        )

    @torch.inference_mode()
    def __call__(self, passes: Sequence[Sequence[Span]], *inputs: Tensor) -> Sequence[Tensor]:
        count = len(inputs[0])
        size = next((size for size in self._sizes if size >= count), None)
        num_pages = max((sum(len(span.pages) for span in spans) for spans in passes), default=0)
        if size is None or num_pages > _MOST_PAGES:
            packed_metadata = [
                torch.from_numpy(pack_metadata(self._kv, spans, count)) for spans in passes
            ]
            metadata = [
                TritonAttentionMetadata(self._kv, self._kv.device_config.send(one), count)
                for one in packed_metadata
            ]
            return self._step(metadata, *inputs)
        if (key := (size, len(passes))) not in self._graphs:
            self._graphs[key] = _CapturedGraph(self._step, self._kv, *key, inputs, self._capturer)
        return self._graphs[key]([pack_metadata(self._kv, spans, size) for spans in passes], inputs)


class _CapturedGraph:
    def __init__(
        self,
        step: Step,
        kv: PagedKV,
        size: int,
        num_passes: int,
        like: Sequence[Tensor],
        capturer: "GraphCapturer | None",
    ) -> None:
        self._device_config = kv.device_config
        self._inputs = [rows.new_zeros(size, *rows.shape[1:]) for rows in like]
        length = metadata_length(size, _MOST_PAGES)
        self._metadata_buffers = [
            like[0].new_zeros(length, dtype=torch.int32) for _ in range(num_passes)
        ]
        self._fill(
            [pack_metadata(kv, [], size)] * num_passes
        )  # all padding, so recording stores no KV
        run = partial(
            step,
            [TritonAttentionMetadata(kv, buffer, size) for buffer in self._metadata_buffers],
            *self._inputs,
        )
        self._replay = capturer.capture(run) if capturer else run

    def __call__(
        self, packed_metadata: Sequence[np.ndarray], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        count = len(inputs[0])
        self._fill(packed_metadata)
        for buffer, rows in zip(self._inputs, inputs, strict=True):
            buffer[:count] = rows
        # Copies, because the next replay of any graph may overwrite the originals.
        return [rows[:count].clone() for rows in self._replay()]

    def _fill(self, packed_metadata: Sequence[np.ndarray]) -> None:
        for buffer, array in zip(self._metadata_buffers, packed_metadata, strict=True):
            staged = self._device_config.stage(torch.from_numpy(array))
            buffer[: len(array)].copy_(staged, non_blocking=True)


class GraphCapturer:
    """Records CUDA graphs that run one at a time, and so can share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        # A stream of its own: destroying any graph frees its stream's cuBLAS workspace.
        self._stream, self._scratch = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, run: _Run) -> _Run:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream), ExitStack() as capturing:
            run()  # compiles kernels and lets cuBLAS allocate, neither of which a graph can hold
            if gc.isenabled():  # collecting an old graph would spoil this one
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
