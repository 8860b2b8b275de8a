"""Rewrites a record of OpenAI, LLaMA-Factory, ms-swift, ShareGPT, LLaVA or TRL as a chat request.

Only the keys that a conversation's identity covers are kept, so that no other affects its features.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from eyrie.cluster.errors import suggest
from eyrie.deploy.cli.train.record_images import PLACEHOLDER, image_part, place_images
from eyrie.deploy.json_values import JsonObject

_USERS, _ASSISTANTS = ("human", "user"), ("gpt", "assistant", "bot", "chatgpt", "bing", "bard")
_ROLES = (
    dict.fromkeys(_USERS, "user")
    | dict.fromkeys(_ASSISTANTS, "assistant")
    | dict.fromkeys(("observation", "tool_response", "function_response"), "tool")
)
_CALLING_ROLES = ("function_call", "tool_call")  # their content is a call, as JSON
_OBJECT_TAGS = {"ref": "<ref-object>", "bbox": "<bbox>"}


def as_chat_request(record: JsonObject) -> JsonObject:
    """Raises ValueError for a record that cannot be used. The result is yet to be validated."""
    _check_spelling(record, "mm_processor_kwargs")
    for key in ("videos", "video", "audios", "audio"):
        if record.get(key):
            raise ValueError(f"it has {key!r}, but only text and images are supported")
    messages = _join_calls([message for turn in _turns(record) for message in _messages(turn)])
    roles = [message["role"] for message in messages]
    if (system := _first(record, "system", "system_prompt")) and "system" not in roles:
        messages.insert(0, _message("system", system))
    _fill_in_objects(messages, record.get("objects"))
    place_images(messages, record)
    listed = _as_list(_decode(record.get("tools") or []))  # bare names describe no tool
    tools = [{"function": _function(tool)} for tool in listed if not isinstance(tool, str)]
    return {"messages": messages, "tools": tools}


def _turns(record: JsonObject) -> list[Any]:
    turns = _first(record, "messages", "conversations", "conversation", "prompt")
    if isinstance(turns, list):
        return turns
    # Alpaca's form, and those like it: one question, after a history of questions and answers.
    lead = _first(record, "instruction", "query", "prompt", "question", "problem")
    given = lead, record.get("input"), record.get("context")
    if texts := [text for text in given if text and isinstance(text, str)]:
        history = _as_list(record.get("history") or [])
        pairs = [dict(zip(("human", "gpt"), _as_list(pair), strict=False)) for pair in history]
        return [*pairs, {"human": "\n".join(texts)}]
    if isinstance(chosen := record.get("chosen"), list):  # a preference with an implicit prompt
        return chosen
    _check_spelling(record, "messages", "conversations")
    raise ValueError('it has no list of "messages" or "conversations", and no "prompt"')


def _messages(turn: object) -> Iterator[JsonObject]:
    if not isinstance(turn, dict):
        raise ValueError("a message is not an object")
    role, content = _first(turn, "role", "from"), _first(turn, "content", "value")
    if role is None and (question := _first(turn, *_USERS)) is not None:  # a pair of messages
        yield _message("user", question)
        yield _message("assistant", _first(turn, *_ASSISTANTS))
        return
    _check_spelling(turn, *(("from", "value") if "from" in turn else ("role", "content")))
    if role in _CALLING_ROLES:
        yield _message("assistant", None, calls=_decode(content))
        return
    images = map(image_part, _as_list(turn.get("images")))
    content = [*images, *_as_list(content)]
    yield _message(_ROLES.get(str(role), role), content, turn.get("tool_calls") or None)


def _message(role: object, content: object, calls: object = None) -> JsonObject:
    return {
        "role": role,
        "content": [_part(part) for part in _as_list(content)],
        "tool_calls": [{"function": _function(call)} for call in _as_list(calls)],
    }


def _part(part: object) -> object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    _check_spelling(part, "type")
    match part.get("type"):
        case "text":
            _check_spelling(part, "text")
            return {"type": "text", "text": part.get("text")}
        case "image_url":
            _check_spelling(part, "image_url")
            if isinstance(source := part.get("image_url"), dict):
                _check_spelling(source, "url")
            return image_part(source)
        case "image":
            source = _first(part, "image", "url", "path", "base64", "source")
            return PLACEHOLDER if source is None else image_part(source)
    return part


def _function(item: object) -> object:
    """The function of a tool or a call, whether or not it is wrapped as OpenAI's are."""
    return item.get("function", item) if isinstance(item, dict) else item


def _join_calls(messages: list[JsonObject]) -> list[JsonObject]:
    """ms-swift writes each of an assistant's parallel calls as a message of its own."""
    joined: list[JsonObject] = []
    for message in messages:
        if message["tool_calls"] and joined and joined[-1]["role"] == "assistant":
            joined[-1]["content"] += message["content"]
            joined[-1]["tool_calls"] += message["tool_calls"]
        else:
            joined.append(message)
    return joined


def _fill_in_objects(messages: list[JsonObject], objects: object) -> None:
    """ms-swift's grounding data has a tag in the text for each name and box in `objects`."""
    if not isinstance(objects, dict):
        return
    values = {tag: iter(_as_list(objects.get(key))) for key, tag in _OBJECT_TAGS.items()}
    for part in (part for message in messages for part in message["content"]):
        match part:
            case {"text": str(text)}:
                part["text"] = re.sub(
                    "|".join(values), lambda tag: str(next(values[tag[0]], tag[0])), text
                )


def _check_spelling(fields: JsonObject, *known: str) -> None:
    """An unknown key is passed over, unless it resembles a known one that is absent."""
    absent = set(known) - fields.keys()
    for key in fields:
        if key not in known and (hint := suggest(key, absent)):
            raise ValueError(f"{key[:64]!r} is not a known key{hint}")


def _first(fields: JsonObject, *keys: str) -> Any:
    """Tables that are exported as JSON have null under every key that a row does not use."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _decode(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"a tool or a tool call is not JSON: {error}") from None
