"""Private folders for sockets and keys."""

import tempfile
from pathlib import Path

_PREFIX = "eyrie-"


def make_scratch_folder(inside: str | None = None) -> Path:
    """Only its user can enter it. Its path is short, since a socket's may not pass 107 bytes."""
    parent = inside if inside and len(inside) <= 60 else _parent()
    return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))


def list_scratch_folders() -> list[Path]:
    """Anyone's, and those of processes that were killed too."""
    return [folder for parent in {_parent(), Path("/tmp")} for folder in parent.glob(f"{_PREFIX}*")]


def _parent() -> Path:
    """Short enough for the sockets that Ray keeps 70 characters further down."""
    preferred = tempfile.gettempdir()
    return Path(preferred if len(preferred) <= 20 else "/tmp")
