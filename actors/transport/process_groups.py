"""Makes torch.distributed's process groups: NCCL on GPUs, and Gloo on CPUs.

Neither library authenticates its peers, so between nodes they need a trusted network.
"""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from torch._C import _distributed_c10d as c10d  # the public calls assume one world for a process

from eyrie.cluster.endpoints import LOOPBACK, LinkEndpoint

# A peer may first have to make other connections, and NCCL can take a minute for each.
CONNECT_TIMEOUT = timedelta(seconds=120)
# An operation may wait for a peer to work through its queue. Only a lost peer takes this long.
_OPERATION_TIMEOUT = timedelta(minutes=30)
_NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # an error ends the group, and not the process
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # else the store is polled for requests to dump
    # Otherwise an error blocks the group for a minute.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def file_store(path: Path) -> c10d.Store:
    store = c10d.FileStore(str(path))
    store.set_timeout(CONNECT_TIMEOUT)
    return store


def network_store(owner: LinkEndpoint, listener: socket.socket | None) -> c10d.Store:
    """The store gets our socket, since it would itself listen on every interface."""
    assert owner.store_port is not None
    return c10d.TCPStore(
        owner.location.host,
        owner.store_port,
        is_master=listener is not None,
        timeout=CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )


def make_group(
    store: c10d.Store, rank: int, size: int, device: torch.device, host: str, name: str
) -> Any:
    """Gloo listens on the node's address, `host`, only if the store is on the network too."""
    if device.type == "cuda":
        return _nccl_group(store, rank, size, host, name)
    return _gloo_group(store, rank, size, LOOPBACK if isinstance(store, c10d.FileStore) else host)


def _nccl_group(store: c10d.Store, rank: int, size: int, host: str, name: str) -> Any:
    for variable, value in _NCCL_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # "=": not as a prefix
    options: Any = c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout, options.group_name = _OPERATION_TIMEOUT, name
    return c10d.ProcessGroupNCCL(store, rank, size, options)


def _gloo_group(store: c10d.Store, rank: int, size: int, host: str) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = _OPERATION_TIMEOUT, 1
    options._devices = [gloo.create_device(hostname=host)]
    return gloo(store, rank, size, options)
