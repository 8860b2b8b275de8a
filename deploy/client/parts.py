"""Writes the part of a chat message for an image, a file or a clip."""

from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.json_values import JsonObject


def media_part(kind: MediaKind, url: str, filename: str | None = None) -> JsonObject:
    """The server tells a text file by its `filename`."""
    if kind != "file":
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    name = filename and filename.encode(errors="replace").decode()  # a path may not be UTF-8
    return {"type": "file", "file": {"file_data": url} | ({"filename": name} if name else {})}
