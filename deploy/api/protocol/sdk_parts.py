"""Reads a message and its parts in the shapes that SDKs and frameworks give them.

They are those of OpenAI's chat and Responses APIs, Anthropic, Mistral, LangChain, Vercel's AI SDK,
LiteLLM, OpenRouter, Ollama, vLLM and transformers.
"""

import json
from dataclasses import dataclass
from typing import Any

from eyrie.deploy.api.protocol.sdk_fields import Fields, first_of, nested_in
from eyrie.deploy.api.protocol.sdk_media import (
    AUDIO_TYPES,
    MEDIA_KEYS,
    MEDIA_TYPES,
    Media,
    read_media,
)

_TEXT_TYPES = "text", "input_text", "output_text", "text-plain"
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


@dataclass(frozen=True)
class Document:
    """Anthropic's block, which may have a title, and several parts of its own."""

    parts: list[str | Media]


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
    parts: list[str | Media]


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
        "reasoning_content": _read_reasoning(first_of(message, *_REASONING_KEYS)) or None,
        "tool_calls": [_read_call(c).as_tool_call() if _is_flat_call(c) else c for c in calls],
    }


def merge_calls(listed: list[Any], from_parts: list[Fields]) -> list[Any]:
    """LangChain sends each call both in `tool_calls` and as a part."""
    ids = {str(call.get("id") or "") for call in listed if isinstance(call, dict)}
    return listed + [call for call in from_parts if call["id"] not in ids]


def read_part(
    part: object, role: object
) -> str | Media | Document | Thinking | ToolUse | ToolResult | None:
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
    if kind == "document":
        return _read_document(part)
    if kind in MEDIA_TYPES:
        return read_media(part, kind)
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
    raise ValueError(
        f"a part of type {kind[:64]!r} is not supported; send text, image_url, file or video_url"
    )


def inner_parts(value: object) -> list[object]:
    """The parts and calls that a message holds, or that one of its parts holds in turn."""
    if not isinstance(value, dict):
        return []
    holders = value, value.get("output"), value.get("source")
    lists = (each.get(key) for each in holders if isinstance(each, dict) for key in _KEYS_OF_PARTS)
    return [part for parts in lists if isinstance(parts, list) for part in parts]


def _read_reasoning(value: object) -> str:
    """The text of a thinking part, or of a list of them. Encrypted reasoning has no text."""
    if isinstance(value, list):
        return "".join(map(_read_reasoning, value))
    if isinstance(value, dict):
        return _read_reasoning(first_of(value, *_THINKING_TYPES, "text", "content", "summary"))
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
    if kind == "video":  # a search's hit often has this type, and the URL of a page
        return bool(value.keys() & {"video", "base64"})
    if kind in MEDIA_TYPES:
        return bool(value.keys() & {kind, *MEDIA_KEYS})
    return kind in _RESULT_TYPES


def _is_flat_call(call: object) -> bool:
    return isinstance(call, dict) and "function" not in call and "name" in call


def _type_of(part: Fields) -> str:
    """vLLM lets the key stand for the type."""
    keys = "image_url", "video_url", "text", *AUDIO_TYPES
    kind = part.get("type") or next((key for key in keys if key in part), None)
    if not isinstance(kind, str):
        raise ValueError("a part needs a type, such as 'text' or 'image_url'")
    return kind


def _read_document(part: Fields) -> Document:
    if nested_in(part, "citations").get("enabled"):
        raise ValueError("a document's citations are not supported; leave them off")
    match source := nested_in(part, "source"):
        case {"type": "text"}:
            parts: list[str | Media] = [_string(source, "data")]
        case {"type": "content", "content": content}:
            parts = _read_inner(_as_parts(content, is_result=False), "document")
        case _:
            parts = [read_media(part, "document")]
    heading = [text for text in map(part.get, ("title", "context")) if isinstance(text, str)]
    # A template may put nothing between two texts.
    return Document([f"{p}\n\n" if isinstance(p, str) else p for p in (*heading, *parts) if p])


def _read_inner(given: list[object], holder: str) -> list[str | Media]:
    parts: list[str | Media] = []
    for each in given:
        match part := read_part(each, "tool"):
            case str() | Media():
                parts.append(part)
            case Document():
                parts += part.parts
            case _:
                raise ValueError(f"a part of type {holder!r} may hold only text, images and files")
    return parts


def _read_call(part: Fields) -> ToolUse:
    call_id = first_of(part, "call_id", "toolCallId", "id") or ""
    arguments = first_of(part, "input", "args", "arguments") or {}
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
    given = _as_parts("" if content is None else content, is_result=True)
    parts = _read_inner(given, part["type"])
    if len(texts := [each for each in parts if isinstance(each, str)]) == len(parts):
        parts = ["\n".join(texts)]
    return ToolResult(_string(part, "tool_use_id", "toolCallId", "tool_call_id"), parts)


def _string(part: Fields, *keys: str) -> str:
    value = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
    if value is None:
        raise ValueError(f"a part of type {_type_of(part)!r} needs a string in {keys[0]!r}")
    return str(value)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
