"""Renders a chat template as transformers does, but in chunks, so that it can be stopped."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import meta
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import _compile_jinja_template

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.template_message import Call, TemplateMessage
from eyrie.deploy.json_values import JsonObject

_RESERVED = {
    "messages",
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(ProcessorMixin.apply_chat_template).parameters,
}
# "none" is not among them, since no amount of reasoning is near to it.
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_PRINTED_THINKING = re.compile("thinking[\"']: [\"']Probe")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F", "parameters": _PARAMETERS},
}


class ChatTemplate:
    def __init__(
        self,
        text: str,
        special_tokens: Mapping[str, str],
        takes_parts: bool,
        is_for_tools: bool = False,
    ) -> None:
        """Raises jinja's TemplateSyntaxError. Only a processor's template takes parts.

        A model may keep a second template for tools, which need not work without any.
        """
        self.text, self._is_for_tools = text, is_for_tools
        self._compiled = _compile_jinja_template(text)
        self._special_tokens = special_tokens
        self.variables = meta.find_undeclared_variables(self._compiled.environment.parse(text))
        # Some templates take only strings in system and assistant messages. Others drop strings.
        self._takes_strings, self._takes_thinking_parts = True, False
        self._empty_content: str | None = ""
        if takes_parts:
            self._takes_strings = "Probe" in (
                self.try_render([TemplateMessage("user", ("Probe",))]) or ""
            )
        # Mistral's templates read reasoning only from a part, so that form is tried second.
        if not self._writes_reasoning():
            self._takes_thinking_parts = True
            self._takes_thinking_parts &= self._writes_reasoning()
        # Some write an empty text beside the calls, where the model wrote none. Others refuse null.
        self._empty_content = min(("", None), key=self._measure_calls)

    def find_reserved(self, names: Iterable[str]) -> str | None:
        """The first of these variables that only the server may set."""
        reserved = {*_RESERVED, *self._special_tokens, *self._compiled.globals}
        return next((name for name in names if name in reserved), None)

    def with_effort(self, variables: JsonObject, effort: str | float) -> JsonObject:
        """An effort also sets the switch of a template that has one, unless the caller has."""
        if self.variables.isdisjoint({"reasoning_effort", "enable_thinking"}):
            raise RequestError(
                "reasoning_effort is not supported for this model, whose chat template reads "
                "neither it nor enable_thinking; leave it out, or set a variable in "
                "chat_template_kwargs",
                param="reasoning_effort",
            )
        switch = {"enable_thinking": effort not in ("none", 0)}
        return switch | variables | {"reasoning_effort": effort}

    def with_nearest_effort(self, variables: JsonObject) -> JsonObject:
        """A level that the template refuses becomes the nearest that it takes, or the higher."""
        if (effort := variables.get("reasoning_effort")) not in _EFFORTS or not self._efforts:
            return variables
        rank = _EFFORTS.index
        nearest = min(reversed(self._efforts), key=lambda level: abs(rank(level) - rank(effort)))
        return variables | {"reasoning_effort": nearest}

    @cached_property
    def _efforts(self) -> list[str]:
        question = [TemplateMessage("user", ("Hi",))]
        return [
            level
            for level in _EFFORTS
            if self.try_render(question, reasoning_effort=level, enable_thinking=True) is not None
        ]

    def render(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[JsonObject],
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
    ) -> Iterator[str]:
        ours = {
            "messages": [self._message(message) for message in messages],
            "tools": list(tools) or None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            yield from self._compiled.generate({**variables, **self._special_tokens, **ours})
        except Exception as error:  # a template is a program, and can fail like one
            reason = str(error)[:500]
            raise RequestError(
                f"the model's chat template refused the messages: {reason}", param="messages"
            ) from None

    def try_render(
        self, messages: Sequence[TemplateMessage], has_tools: bool = False, **variables: object
    ) -> str | None:
        """What the template writes, or None if it refuses."""
        tools = [_TOOL] if has_tools or self._is_for_tools else []
        try:
            return "".join(self.render(messages, tools, variables))
        except RequestError:
            return None

    def _message(self, message: TemplateMessage) -> JsonObject:
        """Empty fields are left out, since templates test `'tool_calls' in message`."""
        optional = {
            "name": message.name,
            "tool_calls": [_tool_call(call) for call in message.calls],
            "tool_call_id": message.call_id,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": message.role, "content": self._content(message), **given}

    def _content(self, message: TemplateMessage) -> str | list[dict[str, str]] | None:
        if message.reasoning and self._takes_thinking_parts:
            return [{"type": "thinking", "thinking": message.reasoning}, *map(_part, message.parts)]
        if self._takes_strings and not message.has_image:
            text = "".join(filter(None, message.parts))
            return self._empty_content if message.calls and not text else text
        return list(map(_part, message.parts))

    def _measure_calls(self, empty_content: str | None) -> float:
        """The length of a conversation with a call, given this as the call's content."""
        self._empty_content = empty_content
        calling = TemplateMessage("assistant", calls=(Call("call00001", "f", {"x": "Probe"}),))
        text = self.try_render([TemplateMessage("user", ("Hi",)), calling], has_tools=True) or ""
        return len(text) if "Probe" in text else math.inf

    def _writes_reasoning(self) -> bool:
        """A template that expects a string prints the whole list of parts, which does not count."""
        answer = TemplateMessage("assistant", ("Hi",), reasoning="Probe")
        text = self.try_render([TemplateMessage("user", ("Hi",)), answer]) or ""
        return "Probe" in text and not _PRINTED_THINKING.search(text)


def _part(text: str | None) -> dict[str, str]:
    # Some of Pixtral's templates look for a part's text under "content".
    return {"type": "image"} if text is None else {"type": "text", "text": text, "content": text}


def _tool_call(call: Call) -> JsonObject:
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": call.function}
