"""Turns what a Python caller gives into the body of a request."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL.Image import Image
from pydantic_core import to_jsonable_python

from eyrie.cluster.errors import RequestError
from eyrie.deploy.client.image_files import ImageLike, file_of
from eyrie.deploy.json_values import replace_lone_surrogates
from eyrie.deploy.media.urls import is_url, to_data_url

Prompt = str | Sequence[Mapping[str, Any]]


def chat_body(
    prompt: Prompt, images: Sequence[ImageLike], options: Mapping[str, Any]
) -> dict[str, Any]:
    if isinstance(images, Image | bytes | str | os.PathLike):
        raise TypeError("images must be a list, even of one image")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    body = as_plain_data({"messages": messages, **options})
    if images and messages:
        last = body["messages"][-1]
        content = last.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        urls = [{"type": "image_url", "image_url": {"url": _url_of(image)}} for image in images]
        last["content"] = [*urls, *parts]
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


def _url_of(source_image: ImageLike) -> str:
    """The server fetches a URL. A path is read here, with the caller's own permissions."""
    if isinstance(source_image, str) and is_url(source_image):
        return source_image
    return to_data_url(file_of(source_image))
