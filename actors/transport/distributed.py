"""Sends tensors to another device through torch.distributed: NCCL on GPUs, and Gloo on CPUs.

A channel is a process group of two, and carries tensors one way. A receive is posted only after a
header has announced its send, and no channel leads upstream, so the ends cannot deadlock.
"""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eyrie.actors.transport.packing import ALIGNMENT_BYTES, TensorSpec, pack, packed_bytes, unpack
from eyrie.actors.transport.process_groups import (
    CONNECT_TIMEOUT,
    file_store,
    make_group,
    network_store,
)
from eyrie.actors.worker import Tensors
from eyrie.cluster.endpoints import LinkEndpoint
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.topology import Link
from eyrie.models.errors import first_line

# A receive waits only for the sender's GPU to finish one batch, and for the transfer.
RECEIVE_TIMEOUT = timedelta(seconds=30)
_HALT_CHECK_S = 0.05
_SENDER, _RECEIVER, _TAG = 0, 1, 0


class Channel:
    """Constructing one end waits for the other, and sends an empty buffer to make NCCL connect.

    The sender passes in the `listener` socket that is bound to its endpoint's `store_port`.
    """

    def __init__(
        self,
        link: Link,
        sender: LinkEndpoint,
        receiver: LinkEndpoint,
        is_sender: bool,
        device: torch.device,
        listener: socket.socket | None = None,
    ) -> None:
        self._link, self._device = link, device
        self._waiter = ThreadPoolExecutor(1, "eyrie-gloo")
        rank, own = (_SENDER, sender) if is_sender else (_RECEIVER, receiver)
        is_local = sender.location.node == receiver.location.node
        with self._reporting_errors():
            store = (
                file_store(sender.folder / "store") if is_local else network_store(sender, listener)
            )
            self._group = make_group(store, rank, 2, device, own.location.host, str(link))
            greet = self._group.send if is_sender else self._group.recv
            greet([self._make_buffer([])], 1 - rank, _TAG).wait(CONNECT_TIMEOUT)

    def send(self, specs: Sequence[TensorSpec], tensors: Tensors) -> None:
        """Returns at once. NCCL sends on its own stream, alongside the next batch's work."""
        packed_buffer = self._make_buffer(specs)
        pack(packed_buffer, specs, tensors)
        with self._reporting_errors():
            work = self._group.send([packed_buffer], _RECEIVER, _TAG)
        # Gloo drops a send if nothing holds its work object. With NCCL, torch's allocator keeps the
        # buffer, and waiting would block the current stream.
        if self._device.type != "cuda":
            self._waiter.submit(work.wait)

    def receive(self, specs: Sequence[TensorSpec], is_halted: Callable[[], bool]) -> Tensors:
        """Waits on the host, so that no GPU work is queued behind a buffer that may never come.

        NCCL does not notice that a sender has died, so this gives up once `is_halted` says so.
        """
        packed_buffer = self._make_buffer(specs)
        with self._reporting_errors():
            work = self._group.recv([packed_buffer], _SENDER, _TAG)
            if packed_buffer.is_cuda:
                _wait_until(partial(_poll, work), is_halted)
                work.wait(RECEIVE_TIMEOUT)
            else:  # Gloo cannot be polled: its work completes only in `wait`
                waiting = self._waiter.submit(work.wait, RECEIVE_TIMEOUT)
                _wait_until(lambda seconds: bool(wait([waiting], seconds).done), is_halted)
                waiting.result()
        return unpack(packed_buffer, specs)

    def close(self) -> None:
        """Buffers that have not been received are lost."""
        self._group.abort()
        self._waiter.shutdown(wait=False, cancel_futures=True)

    def _make_buffer(self, specs: Sequence[TensorSpec]) -> Tensor:
        num_bytes = packed_bytes(specs) or ALIGNMENT_BYTES
        return torch.empty(num_bytes, dtype=torch.uint8, device=self._device)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise WorkerLostError(f"the link {self._link} failed: {first_line(error)}") from None


def _wait_until(ends_within: Callable[[float], bool], is_halted: Callable[[], bool]) -> None:
    deadline = time.monotonic() + RECEIVE_TIMEOUT.total_seconds()
    while not ends_within(_HALT_CHECK_S):
        if is_halted():
            raise RuntimeError("its tensors had not come when the pipeline was halted")
        if time.monotonic() > deadline:
            raise RuntimeError("Timed out waiting for its tensors")


def _poll(work: Any, seconds: float) -> bool:
    """Spins, since NCCL's own wait sleeps 1 ms at a time."""
    deadline = time.monotonic() + seconds
    while not work.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(0)  # lets the other threads have the GIL
    return True
