"""Turns what a Python caller gives into the body of a request."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from PIL.Image import Image
from pydantic_core import to_jsonable_python

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.client.image_files import FileLike, ImageLike, file_of
from eyrie.deploy.client.parts import media_part
from eyrie.deploy.json_values import replace_lone_surrogates

Prompt = str | Sequence[Mapping[str, Any]]


def chat_body(
    prompt: Prompt,
    images: Sequence[ImageLike],
    options: Mapping[str, Any],
    files: Sequence[FileLike] = (),
    videos: Sequence[FileLike] = (),
) -> dict[str, Any]:
    media = [*_parts("image", images), *_parts("file", files), *_parts("video", videos)]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    body = as_plain_data({"messages": messages, **options})
    if media and messages:
        last = body["messages"][-1]
        content = last.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        last["content"] = [*media, *parts]
    return body


def as_plain_data(body: dict[str, Any]) -> dict[str, Any]:
    """A copy without the caller's own classes, which the server could not unpickle."""
    try:
        return dict(to_jsonable_python(replace_lone_surrogates(body), fallback=_simplify))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request is not JSON: {error}") from None


def _simplify(value: Any) -> object:
    if isinstance(value, Mapping):
        return replace_lone_surrogates(dict(value))
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    raise ValueError(f"it holds {value!r:.80}")


def _parts(kind: MediaKind, sources: Sequence[ImageLike]) -> list[dict[str, Any]]:
    if isinstance(sources, Image | bytes | bytearray | str | os.PathLike):
        raise TypeError(f"{kind}s must be a list, even of one {kind}")
    return [media_part(kind, source, partial(file_of, source)) for source in sources or ()]
