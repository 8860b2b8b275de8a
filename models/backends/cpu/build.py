"""Compiles `c/` for this processor, once, with the C compiler that the `ziglang` package holds."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_SOURCES = Path(__file__).parent / "c"
_FLAGS = (
    *("-O2", "-g0", "-shared", "-fPIC", "-Wall", "-fvisibility=hidden"),
    *("-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"),  # the source does these
)
_SCRATCH = "building-"
_X86_LEVELS = {"AVX2": "x86_64_v3", "AVX512": "x86_64_v4"}
_CPU_INFO = Path("/proc/cpuinfo")
# The best comes first. Each has Linux's name, and then the compiler's.
_DOT_PRODUCTS = {"avx512_vnni": "avx512vnni", "avx_vnni": "avxvnni", "asimddp": "dotprod"}


class BuildError(Exception):
    """The kernels cannot run here. The message says why."""


def processor_flags() -> list[str]:
    """The compiler's flags for the instructions that torch found.

    ATEN_CPU_CAPABILITY lowers them, and then also turns off the extensions for dot products.
    """
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        base = "baseline"
    elif (base := _X86_LEVELS.get(torch.backends.cpu.get_cpu_capability(), "")) == "":
        raise BuildError(f"this {machine} processor has neither AVX2 nor NEON")
    found = [] if "ATEN_CPU_CAPABILITY" in os.environ else _CPU_INFO.read_text().split()
    extensions = [name for flag, name in _DOT_PRODUCTS.items() if flag in found]
    return [f"-mcpu={'+'.join([base, *extensions[:1]])}"]


def build(flags: Sequence[str]) -> Path:
    """Returns the library's path in the user's cache.

    Its name is a hash of all the build's inputs.
    """
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    facts = repr([sources, _FLAGS, flags, sys.platform, platform.machine(), platform.libc_ver()])
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eyrie"
        path = folder / f"kernels-{_digest(facts.encode())}.so"
        if not _is_whole(path):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a node's workers all start together
                if not _is_whole(path):
                    _compile(flags, path)
    except (OSError, RuntimeError) as error:  # the latter, if there is no home
        raise BuildError(f"they cannot be stored ({error}); set XDG_CACHE_HOME") from None
    return path


def _is_whole(path: Path) -> bool:
    """Check the file's digest. Loading one that a power cut left short would crash the process."""
    try:
        return path.with_suffix(".sum").read_bytes() == _digest(path.read_bytes()).encode()
    except OSError:
        return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _compile(flags: Sequence[str], path: Path) -> None:
    for stale in path.parent.glob(f"{_SCRATCH}*"):  # from a start that was killed
        shutil.rmtree(stale, ignore_errors=True)
    with TemporaryDirectory(prefix=_SCRATCH, dir=path.parent) as scratch:
        built = Path(scratch) / path.name
        command = [sys.executable, "-P", "-m", "ziglang", "cc", *_FLAGS, *flags]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
        result = subprocess.run(
            [*command, _SOURCES / "kernels.c", "-o", built],
            env=os.environ | caches,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            complaint = result.stderr.strip().partition("\n")[0]
            raise BuildError(f"they did not compile ({complaint or result.returncode})")
        built.replace(path)
        path.with_suffix(".sum").write_text(_digest(path.read_bytes()))
