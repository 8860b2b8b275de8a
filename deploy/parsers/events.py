"""What a completion consists of. A stream gives these in the order that the model wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call's first event has its `id` and `name`, and later ones add `arguments`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


Event = TextDelta | ReasoningDelta | ToolCall


def join_calls(chunks: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for chunk in chunks:
        if begun := calls.get(chunk.index):
            chunk = replace(begun, arguments=begun.arguments + chunk.arguments)
        calls[chunk.index] = chunk
    return list(calls.values())
