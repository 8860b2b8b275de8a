"""Reads a part that holds an image, a file or a clip, in the shapes that SDKs give it."""

import re
from dataclasses import dataclass

from eyrie.deploy.api.protocol.sdk_fields import Fields, first_of, nested_in
from eyrie.deploy.media.urls import is_http_url, is_url

NO_AUDIO = "Eyrie takes no audio, whatever the model; send a transcript as text"

AUDIO_TYPES = "input_audio", "audio_url", "audio", "output_audio", "audio_embeds"
_IMAGE_TYPES = "image_url", "image", "input_image"
_VIDEO_TYPES = "video_url", "video", "input_video"
_FILE_TYPES = "file", "input_file", "media", "document", "document_url"
MEDIA_TYPES = _IMAGE_TYPES + _VIDEO_TYPES + _FILE_TYPES + AUDIO_TYPES

_HOLDER_KEYS = "image_url", "video_url", "input_video", "source", "file"
_URL_KEYS = "url", "image_url", "video_url", "file_url", "document_url"
_DATA_KEYS = "data", "base64", "image", "video", "file_data", "fileData"
MEDIA_KEYS = *_URL_KEYS, "source", "data", "base64", "file_data", "file_id"

_LABEL = re.compile(r"data:([^;,]{0,256})", re.IGNORECASE)


@dataclass(frozen=True)
class Media:
    fields: Fields  # those of an `image_url`, a `video_url` or a `file` part


def read_media(part: Fields, kind: str) -> Media:
    """Raises `ValueError` if the part is invalid.

    Keys such as `detail` and `max_pixels` are kept, whether beside the URL or on the part.
    """
    if kind in AUDIO_TYPES:
        raise ValueError(NO_AUDIO)
    source = nested_in(part, *_HOLDER_KEYS)
    url = _find_url(source, kind)
    label = _find_label(part | source, url) if kind in _FILE_TYPES else ""
    if label.startswith("audio/"):
        raise ValueError(NO_AUDIO)
    if kind in _IMAGE_TYPES or label.startswith("image/"):
        return Media(part | {"type": "image_url", "image_url": source | {"url": url}})
    if kind in _VIDEO_TYPES or label.startswith("video/"):
        return Media({"type": "video_url", "video_url": part | source | {"url": url}})
    return Media({"type": "file", "file": part | source | {"file_data": url, "media_type": label}})


def _find_url(source: Fields, kind: str) -> str:
    if isinstance(url := first_of(source, *_URL_KEYS), str):
        return url
    if isinstance(data := first_of(source, *_DATA_KEYS), str):
        return data if is_url(data) else f"data:;base64,{data}"
    file_id = source.get("id" if source.get("source_type") == "id" else "file_id")
    if isinstance(file_id, str) and is_http_url(file_id):  # LiteLLM puts a URL there
        return file_id
    if file_id:
        raise ValueError(
            "a file_id is not supported, since Eyrie stores no files; "
            "send the file in base64, or its URL"
        )
    raise ValueError(f"a part of type {kind!r} needs a url, or a file in base64")


def _find_label(fields: Fields, url: str) -> str:
    """The media type that the part gives its file."""
    in_url = header[1] if (header := _LABEL.match(url)) else ""
    return str(
        first_of(fields, "mediaType", "mimeType", "mime_type", "media_type") or in_url
    ).lower()
