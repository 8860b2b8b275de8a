"""Reads a message and its parts in the shapes that SDKs and frameworks give them.

They are those of OpenAI's chat and Responses APIs, Anthropic, Mistral, LangChain, Vercel's AI SDK,
LiteLLM, OpenRouter, Ollama, vLLM and transformers.
"""

import json
from dataclasses import dataclass
from typing import Any

from eyrie.deploy.media.urls import is_url

NO_AUDIO = "Eyrie takes no audio, whatever the model; send a transcript as text"

_TEXT_TYPES = "text", "input_text", "output_text", "text-plain"
_IMAGE_TYPES = "image_url", "image", "input_image"
_AUDIO_TYPES = "input_audio", "audio_url", "audio", "output_audio", "audio_embeds"
_MEDIA_TYPES = "file", "input_file", "media", "document", "video_url", *_AUDIO_TYPES
_MEDIA_KEYS = "image_url", "url", "source", "data", "base64", "file_data", "file_id"
_THINKING_TYPES = "thinking", "reasoning", "reasoning_content"
_CALL_TYPES = "tool_use", "tool_call", "tool-call", "function_call", "invalid_tool_call"
_RESULT_TYPES = "tool_result", "tool-result"
# Another provider's encrypted reasoning, a citation's number, and a mark for a user interface.
_UNREADABLE_TYPES = "redacted_thinking", "redacted-reasoning", "reference", "step-start"
_REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
)
_KEYS_OF_PARTS = "content", "tool_calls", "output", "value", "summary", *_REASONING_KEYS


Fields = dict[str, Any]


@dataclass(frozen=True)
class Image:
    fields: Fields  # those of an `image_url` part


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class ToolUse:
    id: str
    name: str
    arguments: str | Fields

    def as_tool_call(self) -> Fields:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    parts: list[str | Image]


def read_message(message: Fields) -> Fields:
    """The message with OpenAI's names for its keys.

    `content` is a string, or a list for `read_part`.
    """
    role = "tool" if message.get("role") == "function" else message.get("role")
    content = message.get("content")
    if content in (None, "", []):
        content = message.get("refusal") or ""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError("tool_calls must be a list")
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    return message | {
        "role": role,
        "content": content if isinstance(content, str) else _as_parts(content, role == "tool"),
        "reasoning_content": _read_reasoning(_first(message, *_REASONING_KEYS)) or None,
        "tool_calls": [_read_call(c).as_tool_call() if _is_flat_call(c) else c for c in calls],
    }


def merge_calls(listed: list[Any], from_parts: list[Fields]) -> list[Any]:
    """LangChain sends each call both in `tool_calls` and as a part."""
    ids = {str(call.get("id") or "") for call in listed if isinstance(call, dict)}
    return listed + [call for call in from_parts if call["id"] not in ids]


def read_part(part: object, role: object) -> str | Image | Thinking | ToolUse | ToolResult | None:
    """Returns None if the part has nothing for a model to read.

    Raises `ValueError` if it is invalid.
    """
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError('a part must be an object such as {"type": "text", "text": "Hello"}')
    kind = _type_of(part)
    if kind in _TEXT_TYPES:
        return _string(part, "text")
    if kind == "refusal":
        return _string(part, "refusal")
    if kind in _IMAGE_TYPES or (kind in ("file", "media") and _holds(part, "image")):
        return _read_image(part)
    if kind in _AUDIO_TYPES or (kind in _MEDIA_TYPES and _holds(part, "audio")):
        raise ValueError(NO_AUDIO)
    if kind in _THINKING_TYPES and role in ("assistant", "system"):
        return Thinking(_read_reasoning(part))
    if kind in _THINKING_TYPES + _CALL_TYPES and role != "assistant":
        raise ValueError(f"only an assistant's message may have a part of type {kind!r}")
    if kind in _CALL_TYPES:
        return _read_call(part)
    if kind in _RESULT_TYPES:
        return _read_result(part)
    if kind in _UNREADABLE_TYPES:
        return None
    raise ValueError(f"a part of type {kind[:64]!r} is not supported; send text or an image_url")


def inner_parts(value: object) -> list[object]:
    """The parts and calls that a message holds, or that a result or thinking holds in turn."""
    if not isinstance(value, dict):
        return []
    lists = map(_nested(value, "output").get, _KEYS_OF_PARTS)
    return [part for parts in lists if isinstance(parts, list) for part in parts]


def _read_reasoning(value: object) -> str:
    """The text of a thinking part, or of a list of them. Encrypted reasoning has no text."""
    if isinstance(value, list):
        return "".join(map(_read_reasoning, value))
    if isinstance(value, dict):
        return _read_reasoning(_first(value, *_THINKING_TYPES, "text", "content", "summary"))
    return value if isinstance(value, str) else ""


def _as_parts(content: object, is_result: bool) -> list[object]:
    """A tool's result may be any JSON, which the model then reads as text."""
    parts = content if isinstance(content, list) else [content]
    if is_result and not all(map(_is_part, parts)):
        return [_as_text(content)]
    return parts or [""]


def _is_part(value: object) -> bool:
    """A tool's own JSON may have a `type` too, but none of the keys that hold a part's content."""
    if not isinstance(value, dict):
        return isinstance(value, str)
    kind = value.get("type")
    if kind in _TEXT_TYPES:
        return "text" in value
    if kind in _IMAGE_TYPES + _MEDIA_TYPES:
        return bool(value.keys() & {kind, *_MEDIA_KEYS})
    return kind in _RESULT_TYPES


def _is_flat_call(call: object) -> bool:
    return isinstance(call, dict) and "function" not in call and "name" in call


def _type_of(part: Fields) -> str:
    """vLLM lets the key stand for the type."""
    keys = "image_url", "text", *_AUDIO_TYPES
    kind = part.get("type") or next((key for key in keys if key in part), None)
    if not isinstance(kind, str):
        raise ValueError("a part needs a type, such as 'text' or 'image_url'")
    return kind


def _holds(part: Fields, medium: str) -> bool:
    data = _first(_nested(part, "file"), "file_data", "data", "url")
    media_type = _first(part, "mediaType", "mimeType", "mime_type")
    return str(media_type).startswith(f"{medium}/") or (
        isinstance(data, str) and data.startswith(f"data:{medium}/")
    )


def _read_image(part: Fields) -> Image:
    """Keys such as `detail` and `max_pixels` are kept, whether beside the URL or on the part."""
    source = _nested(part, "image_url", "source", "file")
    url = _first(source, "url", "image_url")
    if isinstance(data := _first(source, "data", "base64", "image", "file_data"), str) and not url:
        url = data if is_url(data) else f"data:;base64,{data}"
    if not isinstance(url, str):
        raise ValueError(f"a part of type {_type_of(part)!r} needs a url, or an image in base64")
    return Image(part | {"type": "image_url", "image_url": source | {"url": url}})


def _read_call(part: Fields) -> ToolUse:
    call_id = _first(part, "call_id", "toolCallId", "id") or ""
    arguments = _first(part, "input", "args", "arguments") or {}
    name = _string(part, "name", "toolName")
    return ToolUse(
        str(call_id), name, arguments if isinstance(arguments, dict) else _as_text(arguments)
    )


def _read_result(part: Fields) -> ToolResult:
    match part:
        case {"output": {"type": "json" | "error-json", "value": value}} | {"result": value}:
            content = _as_text(value)
        case {"output": {"value": content}} | {"output": content} | {"content": content}:
            pass
        case _:
            content = ""
    parts: list[str | Image] = []
    for given in _as_parts("" if content is None else content, is_result=True):
        if not isinstance(each := read_part(given, "tool"), str | Image):
            raise ValueError(f"a part of type {part['type']!r} may hold only text and images")
        parts.append(each)
    if len(texts := [each for each in parts if isinstance(each, str)]) == len(parts):
        parts = ["\n".join(texts)]
    return ToolResult(_string(part, "tool_use_id", "toolCallId", "tool_call_id"), parts)


def _string(part: Fields, *keys: str) -> str:
    value = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
    if value is None:
        raise ValueError(f"a part of type {_type_of(part)!r} needs a string in {keys[0]!r}")
    return str(value)


def _first(fields: Fields, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key)), None)


def _nested(part: Fields, *keys: str) -> Fields:
    """The object under one of the keys, or else the part itself."""
    return next((part[key] for key in keys if isinstance(part.get(key), dict)), part)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
