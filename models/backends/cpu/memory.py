"""Memory for weights, in huge pages where the system gives them on request.

Each step reads every weight once, and with small pages it would miss the TLB every 4 KiB.
"""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20  # only what is written is committed
_CACHE_LINE = 64


class _Slabs(threading.local):
    """Matrices share a slab, since most are about one huge page.

    A slab is freed with its last one.
    """

    rest = memoryview(b"")

    def take(self, num_bytes: int) -> memoryview:
        num_bytes += -num_bytes % _CACHE_LINE
        if num_bytes > len(self.rest):
            slab = mmap.mmap(-1, max(num_bytes, _SLAB_BYTES), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only Linux has them, and not always
                slab.madvise(mmap.MADV_HUGEPAGE)
            self.rest = memoryview(slab)
        taken, self.rest = self.rest[:num_bytes], self.rest[num_bytes:]
        return taken


_slabs = _Slabs()


def allocate(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    room = _slabs.take(shape.numel() * dtype.itemsize)
    return torch.frombuffer(room, dtype=dtype, count=shape.numel()).view(shape)
