"""Reads what a caller sent into values that are safe to hand to a chat template."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.protocol.image_parts import ImageFile
from eyrie.deploy.api.protocol.messages import (
    ChatMessage,
    JsonObject,
    MovedPart,
    Part,
    PastCall,
    ResultPart,
    TextPart,
    Tool,
)
from eyrie.deploy.chat.length import LengthLimit
from eyrie.deploy.chat.special_tokens import SpecialTokenEscaper
from eyrie.deploy.chat.surrogates import replace_lone_surrogates
from eyrie.deploy.chat.template_message import Call, TemplateMessage

MAX_DEPTH = 128

# A template may leave out much of what is sent, such as old reasoning, however small the context.
_MIN_CHARACTERS = 1 << 24
_MIN_ITEMS = 1 << 17


class Sanitizer:
    """Serves one request, and bounds the work on it.

    An item is a JSON value or a typed special token. In a prompt, each takes a token or more.
    """

    def __init__(self, guard: SpecialTokenEscaper, limit: LengthLimit) -> None:
        self._guard, self._limit = guard, limit
        self._characters_left = max(limit.max_characters, _MIN_CHARACTERS)
        self._items_left = max(2 * limit.max_tokens, _MIN_ITEMS)

    def turns(self, message: ChatMessage) -> list[TemplateMessage]:
        """A tool's result that was sent as a part gets a turn of its own."""
        if message.tool_calls and message.role != "assistant":
            raise RequestError(
                f"a {message.role} message has tool_calls, which only an assistant's may have",
                param="messages",
            )
        own = TemplateMessage(
            message.role,
            calls=tuple(map(self._call, message.tool_calls)),
            call_id=self.value(message.tool_call_id, "messages"),
            name=self.value(message.name, "messages"),
            reasoning=self.value(message.reasoning_content, "messages"),
        )
        turns = []
        for call_id, parts in _split_at_results(message.content):
            texts = tuple(self.value(parts, "messages")) or ("",)
            if call_id is None:
                turns.append(replace(own, parts=texts))
                own = TemplateMessage(message.role)
            else:
                turns.append(
                    TemplateMessage("tool", texts, call_id=self.value(call_id, "messages"))
                )
        return turns

    def tool(self, tool: Tool) -> JsonObject:
        given = {key: getattr(tool.function, key) for key in ("name", "description", "parameters")}
        function = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": self.value(function, "tools")}

    def value(self, value: Any, param: str, depth: int = 0) -> Any:
        """A copy of a JSON value, with the special tokens in its strings and keys defused."""
        if depth > MAX_DEPTH:
            raise _too_deep(param)
        self._spend(num_items=1)
        if isinstance(value, str):
            return self._text(value, param)
        if isinstance(value, list | tuple):
            return [self.value(item, param, depth + 1) for item in value]
        if isinstance(value, dict):
            return {
                self.value(key, param): self.value(item, param, depth + 1)
                for key, item in value.items()
            }
        return value

    def _call(self, call: PastCall) -> Call:
        arguments = call.function.arguments
        if isinstance(arguments, str):
            arguments = self._parse(arguments)
        return Call(*(self.value(v, "messages") for v in (call.id, call.function.name, arguments)))

    def _parse(self, arguments: str) -> JsonObject:
        """A call that was cut short comes back in every later request, so it is not refused."""
        # Parsed, a small value takes dozens of times its characters.
        is_small = sum(map(arguments.count, ",[{")) <= self._items_left
        try:
            parsed = json.loads(arguments.strip() or "{}") if is_small else None
            parsed = replace_lone_surrogates(parsed)
        except ValueError:
            parsed = None
        except RecursionError:
            raise _too_deep("messages") from None
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}

    def _text(self, text: str, param: str) -> str:
        self._spend(num_characters=len(text))
        starts = list(islice(self._guard.find(text), self._items_left + 1))
        self._spend(num_items=len(starts))
        return self._guard.escape(text, starts) if starts else text

    def _spend(self, num_items: int = 0, num_characters: int = 0) -> None:
        self._items_left -= num_items
        self._characters_left -= num_characters
        if self._items_left < 0 or self._characters_left < 0:
            raise self._limit.refusal()


def _split_at_results(content: Sequence[Part]) -> list[tuple[str | None, list[str | None]]]:
    """Runs of parts, each with the id of the call that it answers, if it is a result."""
    runs: list[tuple[str | None, list[str | None]]] = [(None, [])]
    parts = (part for part in content if not isinstance(part, MovedPart))
    for part in parts:
        if isinstance(part, ResultPart):
            texts = [text for own in islice(parts, part.num_parts) for text in _texts_of(own)]
            runs += (part.call_id, texts or [part.text]), (None, [])
        else:
            runs[-1][1].extend(_texts_of(part))
    return [run for run in runs if run[1]] or runs


def _texts_of(part: Part) -> list[str | None]:
    """None stands for an image, and each page of a file is one."""
    if isinstance(part, TextPart):
        return [part.text]
    return [None] * (part.num_pages if isinstance(part, ImageFile) else 1)


def _too_deep(param: str) -> RequestError:
    return RequestError(f"{param} has JSON nested more than {MAX_DEPTH} deep", param=param)
