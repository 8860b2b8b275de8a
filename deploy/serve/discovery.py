"""Lets `Client.connect()` find a running `eyrie serve`, through a file private to its user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.tempdirs import PrivateTempDir, list_private_temp_dirs
from eyrie.deploy.serve.embedded import RayAccess

APP_NAME = "eyrie"
_FILENAME = "server.json"


@dataclass(frozen=True)
class _ServerRecord:
    access: RayAccess
    port: int
    pid: int
    started: float  # tells the server from a later process with the same id


@contextmanager
def announce(access: RayAccess, port: int) -> Iterator[None]:
    record = _ServerRecord(access, port, os.getpid(), psutil.Process().create_time())
    with PrivateTempDir() as folder:
        (folder / _FILENAME).touch(0o600)
        (folder / _FILENAME).write_bytes(msgspec.json.encode(record))
        yield


def find_server(port: int | None) -> RayAccess:
    """This user's newest server on this machine, or the one on `port`."""
    records = [record for folder in list_private_temp_dirs() if (record := _read(folder))]
    if matches := [record for record in records if port in (None, record.port)]:
        return max(matches, key=lambda record: record.started).access
    where = f"on port {port}" if port else "on this machine"
    raise EyrieError(
        f"no `eyrie serve` of yours is ready {where}; start one, or give a Ray address"
    )


def _read(folder: Path) -> _ServerRecord | None:
    with suppress(OSError, msgspec.DecodeError, psutil.Error):
        record = msgspec.json.decode((folder / _FILENAME).read_bytes(), type=_ServerRecord)
        if abs(psutil.Process(record.pid).create_time() - record.started) < 2:
            return record
    return None
