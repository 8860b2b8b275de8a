"""Direct links between the processes of one pipeline, so that a step makes no Ray call.

A message is a msgpack header on a socket, and nothing is ever unpickled. Its tensors follow as raw
frames, or wait in a shared GPU buffer (`cuda_ipc`), or go through torch.distributed
(`distributed`).
"""

import socket
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import msgspec
import torch
from torch import Tensor

from eyrie.actors.transport.cuda_ipc import BufferHandle, BufferPool, BufferReader
from eyrie.actors.transport.distributed import Channel
from eyrie.actors.transport.packing import TensorSpec
from eyrie.actors.transport.sockets import Sockets
from eyrie.actors.worker import Tensors
from eyrie.cluster.endpoints import LinkEndpoint, Location
from eyrie.cluster.messages import Halt, Message
from eyrie.cluster.tempdirs import PrivateTempDir
from eyrie.cluster.topology import COORDINATOR, Address, Link

_CPU = torch.device("cpu")


class _Header(msgspec.Struct, array_like=True):
    sender: Address
    message: Message
    tensors: list[TensorSpec]
    carrier: BufferHandle | Literal["frames", "channel"]  # where the tensors are


_decoder = msgspec.msgpack.Decoder(_Header)


class Links:
    """One process's ends of its links. A process sends tensors to at most one other process.

    Each process makes its own `Links`, and then calls `connect` with everyone's `endpoint`. Only a
    pipeline that spans nodes needs a `key`.
    """

    def __init__(
        self,
        address: Address,
        location: Location,
        device: torch.device = _CPU,
        key: bytes | None = None,
        inside: str | None = None,
    ) -> None:
        self._address, self._device = address, device
        self._temp_dir = PrivateTempDir(inside)
        folder = self._temp_dir.path
        self._sockets = Sockets(location, folder, key)
        family = socket.AF_INET6 if ":" in location.host else socket.AF_INET
        self._listener = socket.create_server((location.host, 0), family=family) if key else None
        store_port = self._listener.getsockname()[1] if self._listener else None
        self.endpoint = LinkEndpoint(location, folder, self._sockets.port, store_port)
        self._sending = threading.Lock()  # the encoder sends from two threads
        self._outgoing: BufferPool | Channel | None = None
        self._incoming: dict[Address, BufferReader | Channel] = {}
        self._backlog: deque[tuple[_Header, list[bytes]]] = deque()  # taken from the inbox early

    def connect(
        self, endpoints: Mapping[Address, LinkEndpoint], links: Sequence[Link] = ()
    ) -> None:
        """Give every process `links` in the same order, since channels wait for their peers.

        Every other link goes first. Otherwise each would wait for all those before it.
        """
        self._sockets.endpoints = endpoints
        for link in (*links[::2], *links[1::2]):
            is_sender = link.sender == self._address
            if link.transport == "socket" or not (is_sender or link.receiver == self._address):
                continue
            sender, receiver = endpoints[link.sender], endpoints[link.receiver]
            match link.transport, is_sender:
                case "cuda-ipc", True:
                    self._outgoing = BufferPool(sender.folder, str(link), self._device)
                case "cuda-ipc", False:
                    self._incoming[link.sender] = BufferReader(sender.folder)
                case _, True:
                    listener = self._listener
                    self._outgoing = Channel(link, sender, receiver, True, self._device, listener)
                case _, False:
                    self._incoming[link.sender] = Channel(
                        link, sender, receiver, False, self._device
                    )
        if self._listener:
            self._listener.close()  # unless a store has taken it over

    def send(self, to: Address, message: Message, tensors: Tensors) -> None:
        """Once this returns, the caller may free the tensors or overwrite them on its stream."""
        specs = [TensorSpec.of(name, tensor) for name, tensor in tensors.items()]
        outgoing, header = (
            self._outgoing if tensors else None,
            partial(_Header, self._address, message),
        )
        with self._sending:
            if isinstance(outgoing, Channel):
                self._send_frames(to, header(specs, "channel"))
                outgoing.send(specs, tensors)
            elif outgoing and (buffer_handle := outgoing.put(specs, tensors)):
                self._send_frames(to, header(specs, buffer_handle))
            else:
                self._send_frames(to, header(specs, "frames"), *map(_to_frame, tensors.values()))

    def receive(self, timeout_s: float | None = None) -> tuple[Message, Tensors]:
        """The caller owns the tensors, which are ready for work on the current stream."""
        for incoming in self._incoming.values():
            if isinstance(incoming, BufferReader):
                incoming.release()
        if not (self._backlog or timeout_s is None or self._sockets.has_message(timeout_s)):
            raise TimeoutError(f"no message came in {timeout_s} s")
        header, frames = self._backlog.popleft() if self._backlog else self._receive_frames()
        return header.message, self._collect(header, frames)

    async def receive_async(self) -> Message:
        """Receive a message in the coordinator, which is never sent tensors."""
        return _decoder.decode((await self._sockets.receive_async())[0]).message

    def close(self) -> None:
        """Messages that have not been received may be lost."""
        ends = [end for end in (self._outgoing, *self._incoming.values()) if end]
        with self._sending:
            self._sockets.close()
            # Close them all at once: on a GPU, closing one may wait for a kernel that another must
            # abort.
            with ThreadPoolExecutor(len(ends) or 1) as threads:
                list(threads.map(lambda end: end.close(), ends))
        if self._listener:
            self._listener.close()
        self._temp_dir.remove()

    def _send_frames(self, to: Address, header: _Header, *frames: memoryview) -> None:
        self._sockets.send(to, [msgspec.msgpack.encode(header), *frames])

    def _receive_frames(self) -> tuple[_Header, list[bytes]]:
        first, *frames = self._sockets.receive()
        return _decoder.decode(first), frames

    def _is_halted(self) -> bool:
        """Whether the coordinator's `Halt` is among the messages that wait their turn."""
        while self._sockets.has_message(0):
            self._backlog.append(self._receive_frames())
        return any(h.sender == COORDINATOR and h.message == Halt() for h, _ in self._backlog)

    def _collect(self, header: _Header, frames: Sequence[bytes]) -> Tensors:
        match header.carrier, self._incoming.get(header.sender):
            case BufferHandle() as buffer_handle, BufferReader() as reader:
                return reader.take(buffer_handle, header.tensors, self._device)
            case "channel", Channel() as channel:
                return channel.receive(header.tensors, self._is_halted)
        pairs = zip(header.tensors, frames, strict=True)
        return {spec.name: _from_frame(raw, spec).to(self._device) for spec, raw in pairs}


def _to_frame(tensor: Tensor) -> memoryview:
    # `flatten` would let a lone element keep its stride, which a view as bytes refuses.
    flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _from_frame(raw: bytes, spec: TensorSpec) -> Tensor:
    if not raw:
        return torch.empty(spec.shape, dtype=spec.dtype)  # `frombuffer` refuses an empty buffer
    return torch.frombuffer(bytearray(raw), dtype=spec.dtype).view(spec.shape)
