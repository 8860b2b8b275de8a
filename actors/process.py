"""Tunes the garbage collector and the allocator of a process that serves for a long time.

With torch and transformers imported, one full collection stops a process for as long as dozens of
steps take, and collections are a quarter of the time that those imports take.
"""

import asyncio
import ctypes
import gc
import os
from contextlib import suppress

# OpenMP's default spin after each matmul would take the cores from the next worker.
SHORT_SPIN = {"GOMP_SPINCOUNT": "20000"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WORTH_TRIMMING_BYTES, _TRIM_DELAY_S = 16 << 20, 2


def begin_loading() -> None:
    gc.disable()


def end_loading() -> None:
    gc.collect()
    gc.freeze()
    gc.enable()
    trim()
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        # Otherwise each layer's tensors would be returned to the system, and faulted in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def lower_gpu_priority() -> None:
    """Under NVIDIA's MPS, let other processes' kernels go first. Call it before CUDA starts."""
    os.environ.setdefault("CUDA_MPS_CLIENT_PRIORITY", "1")


def trim() -> None:
    """Hand freed memory back to the system. glibc keeps any that lies below memory in use."""
    with suppress(AttributeError):  # only glibc has this function, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


class Trimmer:
    """Trims the heap soon after much memory was freed. Use it on the event loop."""

    def __init__(self) -> None:
        self._freed_bytes = 0
        self._is_due = False

    def note_freed(self, num_bytes: int) -> None:
        self._freed_bytes += num_bytes
        if self._freed_bytes >= _WORTH_TRIMMING_BYTES and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_TRIM_DELAY_S, self._trim)

    def _trim(self) -> None:
        self._freed_bytes, self._is_due = 0, False
        asyncio.get_running_loop().run_in_executor(None, trim)
