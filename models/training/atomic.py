"""Writes a file so that a kill or a power cut leaves the old one or the new one, whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from eyrie.models.errors import first_line


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to."""
    partial = path.with_suffix(".partial")
    partial.touch()
    mode = partial.stat().st_mode  # safetensors would make the file private
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # each writer has its own
        raise OSError(f"cannot write {path} ({first_line(error)}); is the disk full?") from None
    finally:
        partial.unlink(missing_ok=True)
