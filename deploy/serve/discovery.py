"""How `Client.connect()` finds a running `eyrie serve`: a file that only its user can read."""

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
class _Notice:
    access: RayAccess
    port: int
    pid: int
    started: float  # tells the server from a later process with the same id


@contextmanager
def announce(access: RayAccess, port: int) -> Iterator[None]:
    notice = _Notice(access, port, os.getpid(), psutil.Process().create_time())
    with PrivateTempDir() as folder:
        (folder / _FILENAME).touch(0o600)
        (folder / _FILENAME).write_bytes(msgspec.json.encode(notice))
        yield


def find_server(port: int | None) -> RayAccess:
    """This user's newest server on this machine, or the one on `port`."""
    notices = [notice for folder in list_private_temp_dirs() if (notice := _read(folder))]
    if matches := [notice for notice in notices if port in (None, notice.port)]:
        return max(matches, key=lambda notice: notice.started).access
    where = f"on port {port}" if port else "on this machine"
    raise EyrieError(
        f"no `eyrie serve` of yours is ready {where}; start one, or give a Ray address"
    )


def _read(folder: Path) -> _Notice | None:
    with suppress(OSError, msgspec.DecodeError, psutil.Error):
        notice = msgspec.json.decode((folder / _FILENAME).read_bytes(), type=_Notice)
        if abs(psutil.Process(notice.pid).create_time() - notice.started) < 2:
            return notice
    return None
