"""Rearranges a conversation where its template would drop a part of it, or refuse it.

What a template can take is found by trying it. A conversation that it can take is left as it is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

from eyrie.deploy.api.protocol.messages import JsonObject
from eyrie.deploy.chat import rewrites
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.chat.template_message import Call, TemplateMessage, merged
from eyrie.deploy.chat.tool_prompt import describe_tools, write_out_calls

_SYSTEM, _USER, _ANSWER = (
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
        self._takes_system_with_any_ending = self._takes([_SYSTEM, _USER, _ANSWER])
        self._takes_late_system = self._takes([_USER, _ANSWER, _SYSTEM, _USER])
        self._takes_repeats = self._takes([_USER, _USER, _ANSWER, _ANSWER, _USER])
        self._takes_greeting = self._takes([_ANSWER, _USER])
        self._takes_empty_answer = self._takes([_USER, TemplateMessage("assistant"), _USER])

        def takes_after_question(*turns: TemplateMessage) -> bool:
            return self._takes([_USER, *turns], has_tools=True)

        calling, result = _exchange("call00001")
        other, other_result = _exchange("call00002")
        both = replace(calling, calls=calling.calls + other.calls)
        self._takes_calls = self._knows_tools and takes_after_question(calling, result)
        self._takes_any_id = takes_after_question(*_exchange("call_1"))
        self._takes_parallel_calls = takes_after_question(both, result, other_result)
        self._takes_remarks = takes_after_question(replace(calling, parts=_ANSWER.parts), result)
        self._takes_remarks_apart = takes_after_question(_ANSWER, calling, result, _ANSWER, _USER)
        self._takes_interruption = takes_after_question(calling, result, _USER)

        self._takes_tools_with_image = self._shows_image(_USER)
        # Images are matched to their markers by order, so a result that may move cannot hold any.
        self._takes_images_in_results = (
            self._shows_image(_USER, calling, result)
            and self._takes_parallel_calls
            and (self._takes_remarks or self._takes_remarks_apart)
        )

    def fit(
        self, turns: list[TemplateMessage], tools: Sequence[JsonObject]
    ) -> list[TemplateMessage]:
        if not self._knows_developer:
            turns = rewrites.developer_as_system(turns)
        if tools and not self._knows_tools:
            turns = describe_tools(turns, tools)
        if not self._takes_calls:
            turns = rewrites.rewrite(turns, lambda turn: turn.is_tool_use, write_out_calls)
        elif not self._takes_images_in_results:
            turns = rewrites.images_after_results(turns)

        fitted = self._fit_order(self._fit_calls(self._fit_system(turns)))
        if fitted != turns and not self._takes(turns, has_tools=bool(tools)):
            turns = fitted
        if tools and self._takes_repeats and not self._takes_tools_with_image:
            turns = rewrites.open_without_image(turns)
        return turns

    def _fit_system(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        turns = rewrites.developer_as_system(turns)
        has_question = any(turn.role == "user" for turn in turns)
        if not (self._takes_system if has_question else self._takes_system_alone):
            return rewrites.system_as_user(turns)
        opening = list(takewhile(lambda turn: turn.role == "system", turns))
        rest = turns[len(opening) :]
        if not self._takes_late_system:
            opening = [merged(opening)] if len(opening) > 1 else opening
            rest = rewrites.system_as_user(rest)
        if has_question and rest[-1].role != "user" and not self._takes_system_with_any_ending:
            return rewrites.system_into_last_question(opening, rest)
        return [*opening, *rest]

    def _fit_calls(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        if not any(turn.is_tool_use for turn in turns):
            return turns
        if not self._takes_any_id:
            turns = rewrites.shorten_ids(turns)
        if not self._takes_remarks:
            turns = rewrites.set_remarks_apart(turns)
            if not self._takes_remarks_apart:
                turns = rewrites.one_answer_per_question(turns)
        if not self._takes_parallel_calls:
            turns = rewrites.one_call_at_a_time(turns)
        if not self._takes_interruption:
            turns = rewrites.answer_before_next_question(turns)
        return turns

    def _fit_order(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        if not self._takes_empty_answer:
            turns = rewrites.drop_empty_answers(turns)
        if not self._takes_repeats:
            turns = rewrites.merge_repeats(turns)
        if not self._takes_greeting:
            turns = rewrites.open_with_question(turns)
        return turns

    def _takes(self, turns: Sequence[TemplateMessage], has_tools: bool = False) -> bool:
        """Whether the template writes every text and call of a conversation of this shape."""
        numbers = count()

        def label() -> str:
            return f"Probe{next(numbers)}"

        probe = [
            replace(
                turn,
                parts=tuple(part and (label() if part.strip() else part) for part in turn.parts),
                calls=tuple(Call(call.id, "f", {"x": label()}) for call in turn.calls),
                reasoning=None,
            )
            for turn in turns
        ]
        text = self.template.attempt(probe, has_tools)
        return text is not None and len(set(re.findall(r"Probe\d+", text))) == next(numbers)

    def _shows_image(self, *turns: TemplateMessage) -> bool:
        """In the last turn, with tools. A template that expects a string there prints the list."""
        *earlier, last = turns
        with_image = [*earlier, replace(last, parts=(None, *last.parts))]
        text = self.template.attempt(with_image, has_tools=True)
        if text is None or _PRINTED_PART.search(text):
            return False
        return text != self.template.attempt(turns, has_tools=True)


def _exchange(call_id: str) -> tuple[TemplateMessage, TemplateMessage]:
    calling = TemplateMessage("assistant", calls=(Call(call_id, "f", {"x": "X"}),))
    return calling, TemplateMessage("tool", ("Done",), call_id=call_id)
