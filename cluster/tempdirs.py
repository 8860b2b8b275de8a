"""Private temporary folders for sockets, logs and keys."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX, _LOCK = "eyrie-", "eyrie-owner.lock"


class PrivateTempDir:
    """A folder that only its user can enter. Its path is short enough to hold a Unix socket.

    The process holds a lock on a file in it, which the kernel drops however the process ends. So
    making a folder also removes the neighbouring ones that killed processes have left.
    """

    def __init__(self, inside: str | None = None) -> None:
        parent = Path(inside) if inside and len(inside) <= 60 else _default_parent()
        for folder in _list_own_folders(parent):
            _remove_if_abandoned(folder)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # The file gets its name only once it is locked, or another process could take it first.
        self._lock = (self.path / "new.lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        Path(self._lock.name).rename(self.path / _LOCK)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def list_private_temp_dirs() -> list[Path]:
    """This user's folders, in the places where a server on this machine would make them."""
    parents = {_default_parent(), Path("/tmp")}
    return [folder for parent in parents for folder in _list_own_folders(parent)]


def _list_own_folders(parent: Path) -> list[Path]:
    folders = []
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError):
            if folder.lstat().st_uid == os.getuid():
                folders.append(folder)
    return folders


def _remove_if_abandoned(folder: Path) -> None:
    """A folder without the lock file is not ours, and is left alone."""
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def _default_parent() -> Path:
    """A short path, since Ray puts its sockets 75 characters deeper and the limit is 107."""
    preferred = tempfile.gettempdir()
    return Path(preferred if len(preferred) <= 16 else "/tmp")
