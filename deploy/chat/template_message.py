"""A message as a chat template will get it: sanitised, and with None for each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from eyrie.deploy.json_values import JsonObject

Parts = tuple[str | None, ...]  # None stands for an image


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: JsonObject

    @property
    def function(self) -> JsonObject:
        return {"name": self.name, "arguments": self.arguments}


@dataclass(frozen=True)
class TemplateMessage:
    role: str
    parts: Parts = ("",)
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None

    @property
    def is_empty(self) -> bool:
        return all(part == "" for part in self.parts)

    @property
    def has_image(self) -> bool:
        return None in self.parts

    @property
    def is_tool_use(self) -> bool:
        return self.role == "tool" or bool(self.calls)

    @property
    def is_assistant_text(self) -> bool:
        return self.role == "assistant" and not self.calls


def merged(messages: Sequence[TemplateMessage], separator: str = "\n\n") -> TemplateMessage:
    """The first message, with the content of them all. Neighbouring texts become one part."""
    spaced = [
        part for message in messages if not message.is_empty for part in (separator, *message.parts)
    ]
    parts: list[str | None] = []
    for is_image, group in groupby(spaced[1:], key=lambda part: part is None):
        run = list(group)
        parts += run if is_image else ["".join(filter(None, run))]
    return replace(messages[0], parts=tuple(parts) or ("",))
