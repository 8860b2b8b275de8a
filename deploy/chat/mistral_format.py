"""Writes conversations as the mistral-common package does, for a model that has tekken.json.

The messages are normalised here, and then given to the template for the tokenizer's version.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import ContentPart, Message
from eyrie.deploy.chat.mistral_template import build_template
from eyrie.deploy.json_values import replace_lone_surrogates
from eyrie.models.loading.mistral.tekken import TekkenTokenizer

_SEPARATOR = "\n\n"
_MAX_PARSED_VALUES = 1 << 20  # parsed, a small value takes dozens of times its characters


class MistralFormat:
    def __init__(self, tokenizer: TekkenTokenizer, boundary: str) -> None:
        """No token spans the `boundary`."""
        self._version, self._boundary = tokenizer.version, boundary
        self._has_reasoning = self._version >= 13 and "[THINK]" in tokenizer.added_tokens_encoder
        takes_thoughts = self._has_reasoning and self._version < 15
        self.thought_tags = ("[THINK]", "[/THINK]") if takes_thoughts else None
        self.template = build_template(
            self._version, self._has_reasoning, tokenizer.reasoning_effort
        )

    def in_prompt_order(self, messages: Sequence[Message]) -> list[Message]:
        """From v11 on, tool results are in the order of their calls."""
        if self._version < 11:
            return list(messages)
        ordered: list[Message] = []
        places: dict[str | None, int] = {}
        for role, group in groupby(messages, key=lambda message: message.role):
            run = list(group)
            if role == "tool":
                run.sort(key=lambda result: places.get(result.tool_call_id, len(places)))
            elif role == "assistant":
                calls = (call for message in run for call in message.tool_calls)
                places = {call.id: place for place, call in enumerate(calls)}
            ordered += run
        return ordered

    def normalize(self, messages: Sequence[Message]) -> list[Message]:
        normalized: list[Message] = []
        for role, run in groupby(self.in_prompt_order(messages), key=lambda message: message.role):
            if role == "user":
                normalized.append(Message(role, _image_first(self._join(list(run)))))
            elif role == "assistant":
                normalized.append(self._assistant_message(list(run)))
            elif role == "tool":
                normalized += map(self._tool_message, run)
            else:
                normalized += (Message("system", self._join([message])) for message in run)
        return normalized if self._version >= 7 else self._without_system_messages(normalized)

    def _join(self, messages: Sequence[Message]) -> list[ContentPart]:
        """The messages' content, in which neighbouring texts have become one."""
        within = "" if self._version >= 15 else _SEPARATOR
        runs: list[list[str] | ContentPart] = []
        for message in messages:
            for number, part in enumerate(filter(None, message.parts)):
                if not isinstance(part, str):
                    runs.append(part)
                elif runs and isinstance(runs[-1], list):
                    runs[-1] += within if number else _SEPARATOR, part
                else:
                    runs.append([part])
        return ["".join(run) if isinstance(run, list) else run for run in runs]

    def _assistant_message(self, run: Sequence[Message]) -> Message:
        parts, calls = self._join(run), [call for each in run for call in each.tool_calls]
        thoughts = [each.reasoning for each in run if each.reasoning and self._has_reasoning]
        if parts and isinstance(parts[-1], str) and not thoughts:
            parts[-1] = parts[-1].rstrip(" ")
        return Message("assistant", parts, calls, reasoning=_SEPARATOR.join(thoughts) or None)

    def _tool_message(self, message: Message) -> Message:
        parts = self._join([message])
        if self._version < 7:
            images = [part for part in parts if not isinstance(part, str)]
            parts = [_as_json(_text_of(parts) or "{}"), *images]
        return replace(message, parts=parts)

    def _without_system_messages(self, messages: Sequence[Message]) -> list[Message]:
        """v3 puts their text at the start of the last user message."""
        prompt = self._join([message for message in messages if message.role == "system"])
        rest = [message for message in messages if message.role != "system"]
        if not rest or rest[0].role != "user":
            rest.insert(0, Message("user"))
        if not all(isinstance(part, str) for part in prompt):
            raise RequestError("this model takes only text in a system message", param="messages")
        if prompt:
            last = max(at for at, message in enumerate(rest) if message.role == "user")
            opening, parts = _text_of(prompt) + _SEPARATOR, rest[last].parts
            boundary = "" if all(isinstance(part, str) for part in parts) else self._boundary
            rest[last] = Message("user", [opening + boundary, *parts])
        return rest


def _image_first(parts: list[ContentPart]) -> list[ContentPart]:
    """Only a lone image after a text moves, so images never change their order."""
    return parts[::-1] if [isinstance(part, str) for part in parts] == [True, False] else parts


def _text_of(parts: Sequence[ContentPart]) -> str:
    return _SEPARATOR.join(part for part in parts if isinstance(part, str))


def _as_json(text: str) -> str:
    """The JSON in the text, spaced in the usual way. Any other text becomes a JSON string."""
    try:
        is_small = sum(map(text.count, ",[{")) <= _MAX_PARSED_VALUES
        value = replace_lone_surrogates(json.loads(text)) if is_small else text
        return json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
