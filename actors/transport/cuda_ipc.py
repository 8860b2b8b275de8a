"""Passes tensors to another process on the same GPU, through buffers that both have mapped.

The sender owns the buffers. Neither end's stream ever waits for the other's, so a process that dies
cannot leave the survivor's stream stuck. Each buffer goes through this cycle:

- The sender queues the copy in, records its event, marks the buffer busy and sends a handle.
- The receiver sees the event complete, and queues the copy out.
- Once that copy has run, the receiver marks the buffer free for the sender to use again.

Each buffer has a file in the sender's folder. The file's first byte is the busy mark, and the
sender holds a lock on it for as long as it lives. On the CPU the file also holds the tensors.
"""

import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import msgspec
import torch
from torch import Tensor

from eyrie.actors.transport.packing import ALIGNMENT_BYTES, TensorSpec, pack, packed_bytes, unpack
from eyrie.actors.worker import Tensors
from eyrie.cluster.errors import WorkerLostError

MIN_BUFFER_BYTES = 2**20  # every decode step fits, so that none needs a new mapping
MAX_BUFFERS = 32  # for each link, so that a stalled receiver cannot fill the GPU
MAX_SPARE_BUFFERS = 4
_FREE, _BUSY = 0, 1
_SPIN_S, _SLEEP_S = 0.02, 0.0002  # poll through a decode step, and sleep through a prefill


class _CudaHandles(msgspec.Struct, array_like=True):
    memory: tuple[bytes, int, int]  # its handle, size and offset
    event: bytes


class BufferHandle(msgspec.Struct, array_like=True, tag=True):
    """Travels in a message's header, in place of the tensors."""

    link: str
    buffer: str  # the name of its file
    cuda: _CudaHandles | None
    pool: list[str]  # every buffer that the link still has; the receiver unmaps the rest


class BufferPool:
    """The sending end of one link. Send the handles in the order in which `put` returned them."""

    def __init__(self, folder: Path, link: str, device: torch.device) -> None:
        self._folder, self._link, self._device = folder, link, device
        self._buffers: list[_Buffer] = []

    # Inference mode may write to any buffer, whichever mode that was made in.
    @torch.inference_mode()
    def put(self, specs: Sequence[TensorSpec], tensors: Tensors) -> BufferHandle | None:
        """Queue a copy on the current stream. Returns None if `MAX_BUFFERS` messages are unread."""
        buffer = self._find_buffer(packed_bytes(specs))
        if buffer is None:
            return None
        buffer.fill(specs, tensors)
        return BufferHandle(self._link, buffer.name, buffer.cuda, [b.name for b in self._buffers])

    def close(self) -> None:
        while self._buffers:
            self._buffers.pop().close()

    def _find_buffer(self, num_bytes: int) -> "_Buffer | None":
        """The smallest free buffer that fits, or a new one. Surplus free buffers are closed."""
        spare = sorted((b for b in self._buffers if b.is_free), key=lambda b: b.num_bytes)
        found = next((b for b in spare if b.num_bytes >= num_bytes), None)
        for surplus in [b for b in spare if b is not found][:-MAX_SPARE_BUFFERS]:
            self._buffers.remove(surplus)
            surplus.close()
        if found is None and len(self._buffers) < MAX_BUFFERS:
            power_of_two = 1 << (max(num_bytes, MIN_BUFFER_BYTES) - 1).bit_length()
            found = _Buffer(self._folder, power_of_two, self._device)
            self._buffers.append(found)
        return found


class BufferReader:
    """The receiving end of one link."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: dict[str, _MappedBuffer] = {}
        self._last_read: _MappedBuffer | None = None

    def take(
        self, buffer_handle: BufferHandle, specs: Sequence[TensorSpec], device: torch.device
    ) -> Tensors:
        """Returns copies of the tensors. Raises `WorkerLostError` if the sender has died."""
        self.release()
        for name in self._mapped.keys() - buffer_handle.pool:
            self._mapped.pop(name).close()
        try:
            if buffer_handle.buffer not in self._mapped:
                self._mapped[buffer_handle.buffer] = _MappedBuffer(
                    self._folder, buffer_handle, device
                )
            tensors = self._mapped[buffer_handle.buffer].read(specs, device)
        except (FileNotFoundError, BrokenPipeError):
            raise WorkerLostError(
                f"the link {buffer_handle.link} lost its sender before its tensors were read"
            ) from None
        self._last_read = self._mapped[buffer_handle.buffer]
        return tensors

    def release(self) -> None:
        """Give the last buffer back. This waits for the copy out, so queue other work first."""
        if self._last_read:
            self._last_read.release()
            self._last_read = None

    def close(self) -> None:
        self.release()
        while self._mapped:
            self._mapped.popitem()[1].close()


class _Buffer:
    def __init__(self, folder: Path, num_bytes: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        descriptor, path = tempfile.mkstemp(prefix="buffer-", dir=folder)
        self._path, self._file = Path(path), os.fdopen(descriptor, "r+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.truncate(ALIGNMENT_BYTES + (0 if on_gpu else num_bytes))
        self._shared = mmap.mmap(descriptor, 0)
        self.name, self.num_bytes = self._path.name, num_bytes
        self.cuda: _CudaHandles | None = None
        if on_gpu:
            self._bytes = torch.empty(num_bytes, dtype=torch.uint8, device=device)
            self._filled = torch.cuda.Event(interprocess=True)
            self._filled.record(torch.cuda.current_stream(device))  # binds it to this GPU
            self.cuda = _CudaHandles(_export(self._bytes), self._filled.ipc_handle())
        else:
            self._bytes = _contents(self._shared)

    @property
    def is_free(self) -> bool:
        return self._shared[0] == _FREE

    def fill(self, specs: Sequence[TensorSpec], tensors: Tensors) -> None:
        pack(self._bytes, specs, tensors)
        if self.cuda:
            self._filled.record(torch.cuda.current_stream(self._bytes.device))
        self._shared[0] = _BUSY

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        fcntl.flock(self._file, fcntl.LOCK_UN)  # closing leaves it locked while it is mapped
        self._file.close()


class _MappedBuffer:
    def __init__(self, folder: Path, buffer_handle: BufferHandle, device: torch.device) -> None:
        self._file = (folder / buffer_handle.buffer).open("r+b")
        _require_sender(self._file)
        self._shared = mmap.mmap(self._file.fileno(), 0)
        self._filled: torch.cuda.Event | None = None
        self._emptied: torch.cuda.Event | None = None
        if buffer_handle.cuda:
            try:
                self._bytes, self._filled = _open_on_gpu(buffer_handle.cuda, device)
            except RuntimeError:
                _require_sender(self._file)  # the sender may have died since the check above
                raise
            self._emptied = torch.cuda.Event()
        else:
            self._bytes = _contents(self._shared)

    def read(self, specs: Sequence[TensorSpec], device: torch.device) -> Tensors:
        # The event is polled, since nothing can cancel a stream's wait for a dead process's event.
        spin_until = time.monotonic() + _SPIN_S
        _require_sender(self._file)
        while self._filled is not None and not self._filled.query():
            if time.monotonic() > spin_until:
                time.sleep(_SLEEP_S)
            _require_sender(self._file)
        tensors = {name: t.to(device, copy=True) for name, t in unpack(self._bytes, specs).items()}
        if self._emptied is not None:
            self._emptied.record(torch.cuda.current_stream(self._bytes.device))
        return tensors

    def release(self) -> None:
        if self._emptied is not None:
            self._emptied.synchronize()
        self._shared[0] = _FREE

    def close(self) -> None:
        self._file.close()


def _export(buffer: Tensor) -> tuple[bytes, int, int]:
    """torch would keep the memory until the receiver released it, which a lost one never does.

    So the receiver's reference is released here, and only the busy mark protects a buffer.
    """
    storage = buffer.untyped_storage()
    _, handle, size, offset, counter_file, counter_offset, *_ = storage._share_cuda_()
    storage._release_ipc_counter_cuda(counter_file, counter_offset)
    return handle, size, offset


def _open_on_gpu(handles: _CudaHandles, device: torch.device) -> tuple[Tensor, torch.cuda.Event]:
    # The sender may know the GPU by another number. This also starts CUDA, as mapping needs.
    buffer = torch.empty(0, dtype=torch.uint8, device=device if device.type == "cuda" else "cuda")
    # torch ignores a reference count whose file it cannot open, as it does after a sender's end.
    no_counter, no_event_to_wait_for = (b"", 0), (b"", False)
    storage = torch.UntypedStorage._new_shared_cuda(
        buffer.device.index, *handles.memory, *no_counter, *no_event_to_wait_for
    )
    return buffer.set_(storage), torch.cuda.Event.from_ipc_handle(buffer.device, handles.event)


def _require_sender(file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    raise BrokenPipeError


def _contents(shared: mmap.mmap) -> Tensor:
    return torch.frombuffer(shared, dtype=torch.uint8, offset=ALIGNMENT_BYTES)
