"""Keeps what a process loads at start-up out of the garbage collector's way.

With torch and transformers imported, one full collection stops a process for as long as dozens of
steps take, and collections are a quarter of the time that those imports take.
"""

import ctypes
import gc
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def begin_loading() -> None:
    gc.disable()


def end_loading() -> None:
    gc.collect()
    gc.freeze()
    gc.enable()
    with suppress(AttributeError):  # only glibc has these, and only glibc needs telling
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        # Or each layer's tensors would be handed back to the system, and faulted in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
