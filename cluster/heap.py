"""Keeps what a process loads at start-up out of the garbage collector's way.

With torch and transformers imported, one full collection stops a process for as long as dozens of
steps take, and collections are a quarter of the time that those imports take.
"""

import ctypes
import gc
from contextlib import suppress


def begin_loading() -> None:
    gc.disable()


def end_loading() -> None:
    gc.collect()
    gc.freeze()
    gc.enable()
    with suppress(AttributeError):  # only glibc has it, and only glibc needs telling
        ctypes.CDLL(None).malloc_trim(0)
