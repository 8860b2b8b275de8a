"""The memory that this process may use: the machine's, or less under a container's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Memory(NamedTuple):
    total_bytes: int
    used_bytes: int  # by every process

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes


# By the controller's name in /proc/self/cgroup: cgroup v2 has none, and v1 has a mount for each.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def measure_host(root: Path = Path("/")) -> Memory:
    """The page cache counts as free, since the kernel gives it up on demand."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.total - machine.available), *_cgroup_limits(root)]
    total = min(limit.total_bytes for limit in limits)
    return Memory(total, total - min(limit.free_bytes for limit in limits))


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    """The limits of this process's cgroup and those above it.

    A container may see only the top one.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # it has no such file, or its limit is "max"
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                yield Memory(limit, usage - cached)
