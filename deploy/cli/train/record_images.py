"""The images of a training record: where they go in its messages, and where their bytes are."""

import os
import re
from base64 import b64decode
from pathlib import Path

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.media.urls import is_url, to_data_url
from eyrie.models.media.decode import SUFFIXES

PLACEHOLDER = {"type": "image"}  # a part that stands for the record's next image

_TAG = re.compile("\n?<image>\n?")  # LLaVA sets it off with a newline
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{64,}={0,2}\s*")


def image_part(source: object) -> JsonObject:
    """`source` is a path, a URL or base64, alone or in an object such as `datasets` writes."""
    if isinstance(source, dict):
        source = next(filter(None, map(source.get, ("url", "data", "bytes", "path"))), None)
    return {"type": "image_url", "image_url": {"url": source}}


def place_images(messages: list[JsonObject], record: JsonObject) -> None:
    """Puts the images that the record lists where its placeholders or `<image>` tags are.

    As in ms-swift and TRL, those without a place go before the first question.
    """
    sources = _list_sources(record)
    parts = [part for message in messages for part in message["content"]]
    if PLACEHOLDER not in parts:
        if any(isinstance(part, dict) and part.get("type") == "image_url" for part in parts):
            return  # the messages hold their own images
        if not sources:
            _refuse_images_under_other_keys(record)
            if not any(map(_has_tag_at_an_end, parts)):
                return  # within a sentence, it is a word: SVG has such an element
        for message in messages:
            if sources or message["role"] == "user":
                message["content"] = [p for part in message["content"] for p in _split(part)]
    num_places = sum(message["content"].count(PLACEHOLDER) for message in messages)
    if num_places > len(sources):
        raise ValueError(
            f'it has places for {num_places} images, but "images" lists {len(sources)}'
        )
    if question := next((message for message in messages if message["role"] == "user"), None):
        question["content"][:0] = [PLACEHOLDER] * (len(sources) - num_places)
    images = map(image_part, sources)
    for message in messages:
        message["content"] = [next(images) if p == PLACEHOLDER else p for p in message["content"]]


def as_url(source: str, folder: Path) -> str:
    """A relative path is tried in `folder` and then in the working one, as by LLaMA-Factory."""
    if is_url(source):
        return source
    name = os.path.expanduser(source.removeprefix("file://"))  # noqa: PTH111 - it never raises
    paths = list(dict.fromkeys([(folder / name).absolute(), Path(name).absolute()]))
    if path := next(filter(os.path.isfile, paths), None):  # `Path` raises for too long a name
        return to_data_url(path.read_bytes())
    if _BASE64.fullmatch(source):
        return to_data_url(b64decode(source))
    raise ValueError(f"there is no file {' or '.join(repr(str(path)[:300]) for path in paths)}")


def _list_sources(record: JsonObject) -> list[object]:
    listed = record.get("images") or record.get("image") or record.get("image_url") or []
    if not listed and _names_a_image(name := record.get("file_name")):  # an imagefolder's key
        return [name]
    return listed if isinstance(listed, list) else [listed]


def _names_a_image(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(tuple(SUFFIXES))


def _has_tag_at_an_end(part: object) -> bool:
    text = str(part.get("text")).strip() if isinstance(part, dict) else ""
    return text.startswith("<image>") or text.endswith("<image>")


def _split(part: object) -> list[object]:
    """Split a text part at each `<image>` tag, and put a placeholder there."""
    match part:
        case {"type": "text", "text": str(text)} if _TAG.search(text):
            texts = ({"type": "text", "text": piece} for piece in _TAG.split(text))
            parts = [each for piece in texts for each in (PLACEHOLDER, piece)][1:]
            return [each for each in parts if each.get("text") != ""]
    return [part]


def _refuse_images_under_other_keys(record: JsonObject) -> None:
    """LLaMA-Factory lets a data set name its own columns, in a file that is not read here."""
    for key, value in record.items():
        name = value[0] if isinstance(value, list) and value else value
        if _names_a_image(name) and re.search("ima?g|pic|photo|file|path", key.lower()):
            raise ValueError(f'images are read from "images", not from {key[:64]!r}')
