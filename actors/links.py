"""Direct links between the processes of one pipeline, so that a step makes no Ray call.

A message is a msgpack header: nothing from a socket is unpickled. Its tensors follow as raw frames,
or, between processes on one card, stay there in a buffer that the header names (see `ipc`).
The sockets are files in a folder that only their user can enter.
"""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
import zmq
import zmq.asyncio
from torch import Tensor

from eyrie.actors.ipc import BufferPool, BufferReader, TensorSpec, Ticket
from eyrie.actors.worker import Tensors
from eyrie.cluster.messages import Message
from eyrie.cluster.topology import Address

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SharedDevice:
    """This process's device, and the other processes that compute on the same one."""

    device: torch.device
    peers: Collection[Address]


class _Header(msgspec.Struct, array_like=True):
    message: Message
    tensors: list[TensorSpec]
    # The sender chooses each link's transport, and says here where the tensors are. None: frames.
    ticket: Ticket | None = None


_decoder = msgspec.msgpack.Decoder(_Header)


class Links:
    """One process's inbox, and its connections to the others'. Each link keeps its order."""

    def __init__(self, folder: Path, address: Address, shared: SharedDevice | None = None) -> None:
        self._folder = folder
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # Sending never blocks. The scheduler's bound on batches in flight bounds the queues.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(self._endpoint(address))
        self._async_inbox: zmq.asyncio.Socket | None = None
        self._outboxes: dict[Address, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()  # the encoder sends from two threads
        self._reader = BufferReader(folder)
        self._pools: dict[Address, BufferPool] = {}
        if shared:
            for peer in set(shared.peers) - {address}:  # CUDA cannot open a process's own handles
                self._pools[peer] = BufferPool(folder, f"{address} to {peer}", shared.device)

    def send(self, to: Address, message: Message, tensors: Tensors) -> None:
        """The caller may then free its tensors, or overwrite them on the current stream."""
        specs = [TensorSpec.of(name, tensor) for name, tensor in tensors.items()]
        if tensors and to in self._pools:
            with self._sending:
                if ticket := self._pools[to].put(specs, tensors):
                    self._post(to, _Header(message, specs, ticket))
                    return
        frames = [_to_frame(tensor) for tensor in tensors.values()]
        with self._sending:
            self._post(to, _Header(message, specs), frames)

    def receive(
        self, device: torch.device, timeout_s: float | None = None
    ) -> tuple[Message, Tensors]:
        """The tensors are the caller's own, and ready for work on the current stream."""
        self._reader.release()
        if timeout_s is not None and not self._inbox.poll(round(timeout_s * 1000)):
            raise TimeoutError(f"no message came in {timeout_s} s")
        return self._unpack(self._inbox.recv_multipart(), device)

    async def receive_async(self) -> Message:
        self._async_inbox = self._async_inbox or zmq.asyncio.Socket.from_socket(self._inbox)
        return self._unpack(await self._async_inbox.recv_multipart(), _CPU)[0]

    def close(self) -> None:
        """Messages that have not been received may be lost."""
        if self._async_inbox:
            self._async_inbox.close(linger=0)
        with self._sending:
            self._context.destroy(linger=0)
            while self._pools:
                self._pools.popitem()[1].close()
        self._reader.close()

    def _post(self, to: Address, header: _Header, frames: Sequence[memoryview] = ()) -> None:
        if to not in self._outboxes:
            self._outboxes[to] = self._context.socket(zmq.PUSH)
            self._outboxes[to].connect(self._endpoint(to))
        self._outboxes[to].send_multipart([msgspec.msgpack.encode(header), *frames])

    def _unpack(self, frames: Sequence[bytes], device: torch.device) -> tuple[Message, Tensors]:
        header = _decoder.decode(frames[0])
        if header.ticket:
            return header.message, self._reader.take(header.ticket, header.tensors, device)
        pairs = zip(header.tensors, frames[1:], strict=True)
        return header.message, {spec.name: _from_frame(raw, spec).to(device) for spec, raw in pairs}

    def _endpoint(self, address: Address) -> str:
        return f"ipc://{self._folder}/{address}"


def _to_frame(tensor: Tensor) -> memoryview:
    # `flatten` would let a lone element keep its stride, which a view as bytes refuses.
    flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _from_frame(raw: bytes, spec: TensorSpec) -> Tensor:
    if not raw:
        return torch.empty(spec.shape, dtype=spec.dtype)  # `frombuffer` refuses an empty buffer
    return torch.frombuffer(bytearray(raw), dtype=spec.dtype).view(spec.shape)
