"""Rearranges a conversation where its chat template would drop a part of it, or refuse it.

What a template accepts is found by trying it. A conversation that it accepts is left as it is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

from eyrie.deploy.chat import rewrites
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.chat.template_message import Call, TemplateMessage, merged
from eyrie.deploy.chat.tool_prompt import describe_tools, write_out_calls
from eyrie.deploy.json_values import JsonObject

_SYSTEM, _USER, _ASSISTANT = (
    TemplateMessage(role, ("Hi",)) for role in ("system", "user", "assistant")
)
_PRINTED_PART = re.compile("type[\"']: [\"']image")


class MessageNormalizer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._knows_tools = "tools" in template.variables
        self._knows_developer = bool(re.search("[\"']developer[\"']", template.text))

        self._takes_system = self._takes([_SYSTEM, _USER])
        self._takes_system_alone = self._takes([_SYSTEM])
        self._takes_system_with_any_ending = self._takes([_SYSTEM, _USER, _ASSISTANT])
        self._takes_late_system = self._takes([_USER, _ASSISTANT, _SYSTEM, _USER])
        self._takes_repeats = self._takes([_USER, _USER, _ASSISTANT, _ASSISTANT, _USER])
        self._takes_greeting = self._takes([_ASSISTANT, _USER])
        self._takes_empty_assistant = self._takes([_USER, TemplateMessage("assistant"), _USER])

        def takes_after_user(*messages: TemplateMessage) -> bool:
            return self._takes([_USER, *messages], has_tools=True)

        calling, result = _exchange("call00001")
        other, other_result = _exchange("call00002")
        both = replace(calling, calls=calling.calls + other.calls)
        self._takes_calls = self._knows_tools and takes_after_user(calling, result)
        self._takes_any_id = takes_after_user(*_exchange("call_1"))
        self._takes_parallel_calls = takes_after_user(both, result, other_result)
        self._takes_text_with_calls = takes_after_user(
            replace(calling, parts=_ASSISTANT.parts), result
        )
        self._takes_text_before_calls = takes_after_user(
            _ASSISTANT, calling, result, _ASSISTANT, _USER
        )
        # Gemma 4's writes it there and then ends the turn, which the model has yet to finish.
        remarked = [_USER, replace(calling, parts=("Probe",)), result]
        self._writes_text_after_results = (
            "Probe" in (template.try_render(remarked, has_tools=True) or "").partition("Done")[2]
        )
        stray = template.try_render([_USER, result], has_tools=True)
        self._drops_stray_results = stray is not None and "Done" not in stray
        self._takes_interruption = takes_after_user(calling, result, _USER)

        self._takes_tools_with_image = self._shows_image(_USER)
        # Images are matched to their markers by order, so a result that may move cannot hold any.
        self._takes_images_in_results = (
            self._shows_image(_USER, calling, result)
            and self._takes_parallel_calls
            and (self._takes_text_with_calls or self._takes_text_before_calls)
        )

    def normalize(
        self, messages: list[TemplateMessage], tools: Sequence[JsonObject]
    ) -> list[TemplateMessage]:
        if not self._knows_developer:
            messages = rewrites.developer_as_system(messages)
        if tools and not self._knows_tools:
            messages = describe_tools(messages, tools)
        if not self._takes_calls:
            messages = rewrites.rewrite(
                messages, lambda message: message.is_tool_use, write_out_calls
            )
        elif not self._takes_images_in_results:
            messages = rewrites.images_after_results(messages)
        if self._drops_stray_results:
            messages = rewrites.translate_stray_results(messages, write_out_calls)
        if self._writes_text_after_results:
            messages = rewrites.split_text_from_calls(messages)

        normalized = self._normalize_order(self._normalize_calls(self._normalize_system(messages)))
        if normalized != messages and not self._takes(messages, has_tools=bool(tools)):
            messages = normalized
        if tools and self._takes_repeats and not self._takes_tools_with_image:
            messages = rewrites.open_without_image(messages)
        return messages

    def _normalize_system(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        messages = rewrites.developer_as_system(messages)
        has_user_message = any(message.role == "user" for message in messages)
        if not (self._takes_system if has_user_message else self._takes_system_alone):
            return rewrites.system_as_user(messages)
        opening = list(takewhile(lambda message: message.role == "system", messages))
        rest = messages[len(opening) :]
        if not self._takes_late_system:
            opening = [merged(opening)] if len(opening) > 1 else opening
            rest = rewrites.system_as_user(rest)
        if has_user_message and rest[-1].role != "user" and not self._takes_system_with_any_ending:
            return rewrites.system_into_last_user_message(opening, rest)
        return [*opening, *rest]

    def _normalize_calls(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        if not any(message.is_tool_use for message in messages):
            return messages
        if not self._takes_any_id:
            messages = rewrites.shorten_ids(messages)
        if not self._takes_text_with_calls:
            messages = rewrites.split_text_from_calls(messages)
            if not self._takes_text_before_calls:
                messages = rewrites.merge_assistant_text(messages)
        if not self._takes_parallel_calls:
            messages = rewrites.one_call_at_a_time(messages)
        if not self._takes_interruption:
            messages = rewrites.close_tool_use(messages)
        return messages

    def _normalize_order(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        if not self._takes_empty_assistant:
            messages = rewrites.drop_empty_assistant_messages(messages)
        if not self._takes_repeats:
            messages = rewrites.merge_repeats(messages)
        if not self._takes_greeting:
            messages = rewrites.open_with_user_message(messages)
        return messages

    def _takes(self, messages: Sequence[TemplateMessage], has_tools: bool = False) -> bool:
        """Whether the template writes every text and call of a conversation of this shape."""
        numbers = count()

        def label() -> str:
            return f"Probe{next(numbers)}"

        probe = [
            replace(
                message,
                parts=tuple(part and (label() if part.strip() else part) for part in message.parts),
                calls=tuple(Call(call.id, "f", {"x": label()}) for call in message.calls),
                reasoning=None,
            )
            for message in messages
        ]
        text = self.template.try_render(probe, has_tools)
        return text is not None and len(set(re.findall(r"Probe\d+", text))) == next(numbers)

    def _shows_image(self, *messages: TemplateMessage) -> bool:
        """Whether the template writes an image and a text in the last message, given tools."""
        *earlier, last = messages
        text, without_image = (
            self.template.try_render([*earlier, replace(last, parts=parts)], has_tools=True)
            for parts in ((None, "Probe"), ("Probe",))
        )
        if text is None or "Probe" not in text or _PRINTED_PART.search(text):
            return False
        return text != without_image


def _exchange(call_id: str) -> tuple[TemplateMessage, TemplateMessage]:
    calling = TemplateMessage("assistant", calls=(Call(call_id, "f", {"x": "X"}),))
    return calling, TemplateMessage("tool", ("Done",), call_id=call_id)
