"""Copies a caller's messages and tools into values that are safe to give to a chat template."""

import json
from itertools import islice
from typing import Any

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import (
    ContentPart,
    ImageFile,
    Message,
    PastToolCall,
    Thought,
    ToolDefinition,
)
from eyrie.deploy.chat.length import LengthLimit
from eyrie.deploy.chat.special_tokens import SpecialTokenEscaper
from eyrie.deploy.chat.template_message import Call, TemplateMessage
from eyrie.deploy.json_values import JsonObject, replace_lone_surrogates

MAX_DEPTH = 128

# A template may leave out much of what is sent, such as old reasoning, however small the context.
_MIN_CHARACTERS = 1 << 24
_MIN_ITEMS = 1 << 17


class Sanitizer:
    """Sanitises one request, and bounds the work on it.

    An item is a JSON value or a typed special token. In a prompt, each takes at least one token.
    """

    def __init__(
        self,
        escaper: SpecialTokenEscaper,
        limit: LengthLimit,
        thought_tags: tuple[str, str] | None = None,
    ) -> None:
        self._escaper, self._limit, self._thought_tags = escaper, limit, thought_tags
        self._characters_left = max(limit.max_characters, _MIN_CHARACTERS)
        self._items_left = max(2 * limit.max_tokens, _MIN_ITEMS)

    def message(self, message: Message) -> TemplateMessage:
        return TemplateMessage(
            message.role,
            tuple(each for part in message.parts for each in self._part(part)) or ("",),
            tuple(map(self._call, message.tool_calls)),
            *(
                self.value(v, "messages")
                for v in (message.tool_call_id, message.name, message.reasoning)
            ),
        )

    def tool(self, tool: ToolDefinition) -> JsonObject:
        given = {key: getattr(tool, key) for key in ("name", "description", "parameters")}
        function = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": self.value(function, "tools")}

    def value(self, value: Any, param: str, depth: int = 0) -> Any:
        """A copy of a JSON value, with the special tokens in its strings and keys escaped."""
        if depth > MAX_DEPTH:
            raise _too_deep(param)
        self._spend(num_items=1)
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list | tuple):
            return [self.value(item, param, depth + 1) for item in value]
        if isinstance(value, dict):
            return {
                self.value(key, param): self.value(item, param, depth + 1)
                for key, item in value.items()
            }
        return value

    def _part(self, part: ContentPart) -> list[str | None]:
        if isinstance(part, Thought):
            if not self._thought_tags:
                raise RequestError(
                    "this model takes no thinking part in a system message; send it as text",
                    param="messages",
                )
            return [self.value(part.text, "messages").join(self._thought_tags)]
        # The template gets None for an image, and each page of a file is an image.
        num_images = part.num_pages if isinstance(part, ImageFile) else 1
        given = [part] if isinstance(part, str) else [None] * num_images
        return [self.value(each, "messages") for each in given]

    def _call(self, call: PastToolCall) -> Call:
        arguments = call.arguments
        if isinstance(arguments, str):
            arguments = self._parse(arguments)
        return Call(*(self.value(v, "messages") for v in (call.id, call.name, arguments)))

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

    def _text(self, text: str) -> str:
        self._spend(num_characters=len(text))
        starts = list(islice(self._escaper.find(text), self._items_left + 1))
        self._spend(num_items=len(starts))
        return self._escaper.escape(text, starts) if starts else text

    def _spend(self, num_items: int = 0, num_characters: int = 0) -> None:
        self._items_left -= num_items
        self._characters_left -= num_characters
        if self._items_left < 0 or self._characters_left < 0:
            raise self._limit.refusal()


def _too_deep(param: str) -> RequestError:
    return RequestError(f"{param} has JSON nested more than {MAX_DEPTH} deep", param=param)
