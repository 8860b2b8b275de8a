"""Turns a file's path or URL, as a user types or drops it, into a part of a message."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.client.parts import media_part

_MAX_BYTES = 48 << 20  # in base64, this fills the largest body that the server takes


def attach(kind: MediaKind, source: str) -> dict[str, Any]:
    """A path is read here, and a URL is left for the server to fetch."""
    return media_part(kind, source, lambda: _read(kind, source))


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
    if not content:
        raise EyrieError(f"the {kind} {source!r} is empty")
    if len(content) > _MAX_BYTES:
        raise EyrieError(
            f"the {kind} {source!r} is over {_MAX_BYTES >> 20} MiB, the most that a request holds; "
            "make it smaller, give a public URL for it, or send it with eyrie.Client"
        )
    return content
