"""One process's ZeroMQ inbox, and its connections to the other inboxes. Each keeps its order.

On one node they are Unix sockets, in folders that only their user can enter. Between nodes they are
TCP, encrypted by CurveZMQ. The handshake needs the listener's public key and never reveals it. So
the pipeline's one key pair, which is handed out through Ray, also keeps strangers out.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import zmq
import zmq.asyncio

from eyrie.cluster.endpoints import LinkEndpoint, Location
from eyrie.cluster.topology import Address


def make_key() -> bytes:
    return zmq.curve_keypair()[1]


class Sockets:
    """With a `key`, the inbox also listens on the node's address."""

    def __init__(self, location: Location, folder: Path, key: bytes | None) -> None:
        self._location, self._key = location, key
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # Sending never blocks. The scheduler's bound on batches in flight bounds the queues.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.IPV6, ":" in location.host)
        # Without keep-alives, a firewall may drop an idle connection.
        self._context.setsockopt(zmq.TCP_KEEPALIVE, 1)
        self._context.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 60)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(_local_endpoint(folder))
        self.port: int | None = None
        if key:  # a socket's options apply to the binds that follow them
            self._inbox.curve_server, self._inbox.curve_secretkey = True, key
            self.port = self._inbox.bind_to_random_port(_network_endpoint(location))
        self._async_inbox: zmq.asyncio.Socket | None = None
        self._outboxes: dict[Address, zmq.Socket[bytes]] = {}
        self.endpoints: Mapping[Address, LinkEndpoint] = {}

    def send(self, to: Address, frames: Sequence[bytes | memoryview]) -> None:
        if to not in self._outboxes:
            self._outboxes[to] = self._connect(self.endpoints[to])
        self._outboxes[to].send_multipart(frames)

    def has_message(self, within_s: float) -> bool:
        return bool(self._inbox.poll(round(within_s * 1000)))

    def receive(self) -> list[bytes]:
        return self._inbox.recv_multipart()

    async def receive_async(self) -> list[bytes]:
        self._async_inbox = self._async_inbox or zmq.asyncio.Socket.from_socket(self._inbox)
        return await self._async_inbox.recv_multipart()

    def close(self) -> None:
        """Messages that have not been received may be lost."""
        if self._async_inbox:
            self._async_inbox.close(linger=0)
        self._context.destroy(linger=0)

    def _connect(self, peer: LinkEndpoint) -> zmq.Socket[bytes]:
        outbox = self._context.socket(zmq.PUSH)
        if peer.location.node == self._location.node:
            outbox.connect(_local_endpoint(peer.folder))
            return outbox
        assert self._key is not None
        outbox.curve_secretkey = self._key
        outbox.curve_publickey = outbox.curve_serverkey = zmq.curve_public(self._key)
        outbox.connect(f"{_network_endpoint(peer.location)}:{peer.port}")
        return outbox


def _local_endpoint(folder: Path) -> str:
    return f"ipc://{folder}/inbox"


def _network_endpoint(location: Location) -> str:
    return f"tcp://[{location.host}]" if ":" in location.host else f"tcp://{location.host}"
