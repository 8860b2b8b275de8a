"""Turns a file's path or URL, as a user types or drops it, into a part of a message."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.client.parts import media_part
from eyrie.deploy.media.urls import is_url, to_data_url

_MAX_BYTES = 256 << 20  # more than the server takes; this only keeps a film out of memory


def attach(kind: MediaKind, source: str) -> dict[str, Any]:
    """A path is read here, and a URL is left for the server to fetch."""
    if is_url(source):
        return media_part(kind, source)
    return media_part(kind, to_data_url(_read(kind, source)), Path(source).name)


def unquoted(typed: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with suppress(ValueError):
        (word,) = shlex.split(typed)
        return word
    return typed


def _read(kind: MediaKind, source: str) -> bytes:
    try:
        path = unquote(urlsplit(source).path) if source.startswith("file://") else source
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise EyrieError(f"cannot read the {kind} {source!r}: {reason}") from None
    if not 0 < len(content) <= _MAX_BYTES:
        size = f"over {_MAX_BYTES >> 20} MiB" if content else "empty"
        raise EyrieError(f"the {kind} {source!r} is {size}")
    return content
