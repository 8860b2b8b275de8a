"""Two changes to Ray Serve inside Eyrie's replica process, for which Serve has no setting.

They replace private names of Ray 2.61, which is why pyproject.toml pins that release.
"""

import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica
from starlette.types import Message, Scope


def patch_replica() -> None:
    """Call it from the replica's constructor, since Serve opens its port right after that."""
    vars(replica).update(add_port_to_grpc_server=_listen_on_node, ASGIReceiveProxy=LazyReceive)


def _listen_on_node(server: Any, _every_interface: str) -> Any:
    """Other replicas dial the node's address, which on a private Ray is loopback."""
    return add_port_to_grpc_server(server, build_address(ray.util.get_node_ip_address(), 0))


class LazyReceive:
    """ASGI's `receive`, which fetches messages from the proxy only when it is called.

    Serve's own fetches every body at once, whether or not there is room for it, and then keeps a
    pickled copy until the request ends.
    """

    def __init__(
        self, scope: Scope, metadata: object, fetch: Callable[[object], Awaitable[bytes]]
    ) -> None:
        self._disconnect = {"type": f"{scope['type']}.disconnect"}
        self._metadata, self._fetch = metadata, fetch
        self._messages = deque[Message]()

    async def __call__(self) -> Message:
        if not self._messages:
            try:
                self._messages += pickle.loads(await self._fetch(self._metadata))
            except KeyError:  # the proxy has finished with the request
                return self._disconnect
        return self._messages.popleft() if self._messages else self._disconnect
