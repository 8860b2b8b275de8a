"""Writes the part of a chat message for an image, a file or a clip."""

from collections.abc import Callable
from pathlib import Path

from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.media.urls import is_url, to_data_url


def media_part(kind: MediaKind, source: object, read: Callable[[], bytes]) -> JsonObject:
    """The server fetches a URL. Anything else is read here, with the caller's own permissions."""
    if isinstance(source, str) and is_url(source):
        url, name = source, ""
    else:
        url, name = to_data_url(read()), Path(source).name if isinstance(source, str | Path) else ""
    if kind != "file":
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    name = name.encode(errors="replace").decode()  # a path may not be UTF-8
    return {"type": "file", "file": {"file_data": url, "filename": name}}
