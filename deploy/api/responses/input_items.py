"""The items of a request's `input`, and the conversation that they make."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
)

from eyrie.cluster.errors import describe_invalid
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import (
    FAIL_FAST,
    LIMIT_PARTS,
    CalledFunction,
    ChatMessage,
    Part,
    PastCall,
)
from eyrie.deploy.api.responses.tools import Callee
from eyrie.deploy.chat.conversation import ContentPart, ImageSource, Message

NOTHING_STORED = "Eyrie stores nothing; send every earlier item in full in input"

_ITEM_TYPES = (
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "reasoning",
)


class MessageItem(ChatMessage):
    type: Literal["message"] = "message"

    def as_message(self) -> ChatMessage:
        return self


class CallItem(RequestModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""  # of a custom tool

    def as_message(self) -> ChatMessage:
        function = CalledFunction(
            name=Callee(self.name, self.namespace).function_name,
            arguments=self.arguments if self.type == "function_call" else {"input": self.input},
        )
        call = PastCall(id=self.call_id, function=function)
        return ChatMessage(role="assistant", content=[], tool_calls=[call])


def _read_output(output: object) -> list[Part]:
    """It is read as a user's content, since a tool's would take an unknown part for JSON text."""
    try:
        return ChatMessage.model_validate({"role": "user", "content": output}).content
    except ValidationError as error:
        raise ValueError(describe_invalid(error).replace("content.", "part ", 1)) from None


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[list[Part], BeforeValidator(_read_output, str | list[Part])]

    def as_message(self) -> ChatMessage:
        result = ChatMessage(role="tool", content=[], tool_call_id=self.call_id)
        return result.model_copy(update={"content": self.output})


class ReasoningText(RequestModel):
    text: str


class ReasoningItem(RequestModel):
    """Another provider's `encrypted_content` holds nothing that a model can read."""

    type: Literal["reasoning"]
    content: Annotated[list[ReasoningText], FAIL_FAST] = Field([])
    summary: Annotated[list[ReasoningText], FAIL_FAST] = Field([])

    def as_message(self) -> ChatMessage:
        text = "\n\n".join(part.text for part in self.content or self.summary)
        return ChatMessage(role="assistant", content=[], reasoning_content=text)


def _check_type(item: object) -> object:
    if not isinstance(item, dict):
        raise ValueError('an item must be an object such as {"role": "user", "content": "Hello"}')
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError(f"an item_reference is not supported: {NOTHING_STORED}")
    if kind not in _ITEM_TYPES:
        known = ", ".join(_ITEM_TYPES)
        raise ValueError(f"an item of type {str(kind)[:64]!r} is not supported; send {known}")
    return item | {"type": kind}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")],
    Discriminator(lambda item: f"<{item['type'].replace('custom_tool', 'function')}>"),
    BeforeValidator(_check_type),
]
Items = Annotated[
    list[_Item],
    Field(min_length=1, fail_fast=True),
    LIMIT_PARTS,
    BeforeValidator(_as_items, str | list[_Item]),
]


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """An assistant's reasoning, text and calls are an item each, but one message to a template."""
    turns: list[list[Message]] = []
    has_calls = False  # the last turn has
    for message in filter(_is_readable, messages):
        last = turns[-1][-1] if turns else None
        # Text ends a turn unless that has calls, which their outputs must follow directly.
        if (
            last
            and last.role == message.role == "assistant"
            and (has_calls or message.tool_calls or not any(last.parts))
        ):
            turns[-1].append(message)
        else:
            turns.append([message])
            has_calls = False
        has_calls |= bool(message.tool_calls)
    return list(map(_as_one, turns))


def _is_readable(message: Message) -> bool:
    return message.role != "assistant" or any(
        (*message.parts, message.tool_calls, message.reasoning)
    )


def _as_one(turn: list[Message]) -> Message:
    first = turn[0]
    if first.role == "tool":
        return replace(first, parts=list(map(_locate_in_output, first.parts)))
    return replace(
        first,
        parts=[part for item in turn for part in item.parts if part] or [""],
        tool_calls=[call for item in turn for call in item.tool_calls],
        reasoning="\n\n".join(item.reasoning for item in turn if item.reasoning) or None,
    )


def _locate_in_output(part: ContentPart) -> ContentPart:
    if isinstance(part, ImageSource):
        return replace(part, param=part.param.replace(".content.", ".output."))
    return part
