"""Direct links between the processes of one pipeline, so that a step makes no Ray call.

A message is a msgpack header and a raw frame for each tensor: nothing from a socket is unpickled.
The sockets are files in a folder that only their user can enter.
"""

import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
import zmq
import zmq.asyncio

from eyrie.actors.worker import Tensors
from eyrie.cluster.messages import Message
from eyrie.cluster.topology import Address

_CPU = torch.device("cpu")


class _Header(msgspec.Struct, array_like=True):
    message: Message
    tensors: list[tuple[str, str, list[int]]]  # name, dtype, shape


_decoder = msgspec.msgpack.Decoder(_Header)


def to_frames(message: Message, tensors: Tensors) -> list[bytes | memoryview]:
    specs = [(name, str(t.dtype).split(".")[1], list(t.shape)) for name, t in tensors.items()]
    raw = [t.cpu().contiguous().view(torch.uint8).numpy().data for t in tensors.values()]
    return [msgspec.msgpack.encode(_Header(message, specs)), *raw]


def from_frames(frames: Sequence[bytes], device: torch.device = _CPU) -> tuple[Message, Tensors]:
    header = _decoder.decode(frames[0])
    tensors = {
        name: torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype)).view(shape).to(device)
        for (name, dtype, shape), raw in zip(header.tensors, frames[1:], strict=True)
    }
    return header.message, tensors


class Links:
    """One process's inbox, and its connections to the others'. Each link keeps its order."""

    def __init__(self, folder: Path, address: Address) -> None:
        self._folder = folder
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # Sending never blocks. The scheduler's bound on batches in flight bounds the queues.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(self._endpoint(address))
        self._async_inbox: zmq.asyncio.Socket | None = None
        self._outboxes: dict[Address, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()  # the encoder sends from two threads

    def send(self, to: Address, message: Message, tensors: Tensors) -> None:
        frames = to_frames(message, tensors)
        with self._sending:
            if to not in self._outboxes:
                self._outboxes[to] = self._context.socket(zmq.PUSH)
                self._outboxes[to].connect(self._endpoint(to))
            self._outboxes[to].send_multipart(frames)

    def receive(self, device: torch.device) -> tuple[Message, Tensors]:
        return from_frames(self._inbox.recv_multipart(), device)

    async def receive_async(self) -> Message:
        self._async_inbox = self._async_inbox or zmq.asyncio.Socket.from_socket(self._inbox)
        return from_frames(await self._async_inbox.recv_multipart())[0]

    def close(self) -> None:
        if self._async_inbox:
            self._async_inbox.close(linger=0)
        self._context.destroy(linger=0)

    def _endpoint(self, address: Address) -> str:
        return f"ipc://{self._folder}/{address}"
