"""Sends tensors to another device through torch.distributed: NCCL on GPUs, and Gloo on CPUs.

A channel is a process group of two, and carries tensors one way. A receive is posted only after a
header has announced its send, and no channel leads upstream, so the ends cannot deadlock. Neither
library authenticates its peer, so between nodes they need a trusted network.
"""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d  # the public calls assume one world for a process

from eyrie.actors.transport.packing import ALIGNMENT_BYTES, TensorSpec, pack, packed_bytes, unpack
from eyrie.actors.worker import Tensors
from eyrie.cluster.endpoints import LOOPBACK, LinkEndpoint
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.topology import Link
from eyrie.models.errors import first_line

# A send waits for the receiver to work through its queue. Only a lost receiver takes this long.
SEND_TIMEOUT = timedelta(minutes=30)
# A receive waits only for the sender's GPU to finish one batch, and for the transfer.
RECEIVE_TIMEOUT = timedelta(seconds=30)
_SPIN_S = 0.05  # poll through a decode step, since NCCL's own wait sleeps 1 ms at a time
_SENDER, _RECEIVER, _TAG = 0, 1, 0
_NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # an error ends the channel, and not the process
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # else the store is polled for requests to dump
    # Otherwise an error blocks the channel for a minute.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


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
            store = _file_store(sender) if is_local else _network_store(sender, listener)
            if device.type == "cuda":
                self._group = _nccl_group(store, rank, own.location.host, str(link))
            else:
                self._group = _gloo_group(store, rank, LOOPBACK if is_local else own.location.host)
            if is_sender:
                self._group.send([self._make_buffer([])], _RECEIVER, _TAG).wait(RECEIVE_TIMEOUT)
            else:
                self.receive([])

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

    def receive(self, specs: Sequence[TensorSpec]) -> Tensors:
        """Waits on the host, so that no GPU work is queued behind a buffer that may never come."""
        packed_buffer = self._make_buffer(specs)
        with self._reporting_errors():
            work = self._group.recv([packed_buffer], _SENDER, _TAG)
            spin_until = time.monotonic() + _SPIN_S
            while (
                packed_buffer.is_cuda and not work.is_completed() and time.monotonic() < spin_until
            ):
                pass
            work.wait(RECEIVE_TIMEOUT)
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


def _file_store(sender: LinkEndpoint) -> c10d.Store:
    store = c10d.FileStore(str(sender.folder / "store"))
    store.set_timeout(RECEIVE_TIMEOUT)
    return store


def _network_store(sender: LinkEndpoint, listener: socket.socket | None) -> c10d.Store:
    """The store gets our socket, since it would itself listen on every interface."""
    assert sender.store_port is not None
    return c10d.TCPStore(
        sender.location.host,
        sender.store_port,
        is_master=listener is not None,
        timeout=RECEIVE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )


def _nccl_group(store: c10d.Store, rank: int, host: str, name: str) -> Any:
    for variable, value in _NCCL_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # "=": not as a prefix
    options: Any = c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout, options.group_name = SEND_TIMEOUT, name
    return c10d.ProcessGroupNCCL(store, rank, 2, options)


def _gloo_group(store: c10d.Store, rank: int, host: str) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = SEND_TIMEOUT, 1
    options._devices = [gloo.create_device(hostname=host)]
    return gloo(store, rank, 2, options)
