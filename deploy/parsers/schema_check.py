"""Holds a finished answer to its whole schemas, of which a grammar may have enforced only part."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from eyrie.cluster.errors import RequestError
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.events import Event, TextDelta, ToolCall, join_calls
from eyrie.deploy.parsers.output_spec import OutputSpec
from eyrie.deploy.structured.validator import find_fault


@dataclass(frozen=True)
class StrictSchemas:
    content: JsonObject | None
    parameters: dict[str, JsonObject]  # of each strict tool

    def __bool__(self) -> bool:
        return self.content is not None or bool(self.parameters)


class SchemaCheck:
    """One for each choice."""

    def __init__(self, schemas: StrictSchemas, spec: OutputSpec) -> None:
        self._schemas, self._reasoning = schemas, spec.reasoning
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    def add(self, events: Sequence[Event]) -> None:
        self._content += (event.text for event in events if isinstance(event, TextDelta))
        self._calls += (event for event in events if isinstance(event, ToolCall))

    def run(self, is_out_of_tokens: bool) -> None:
        """Call it in a thread. Only an answer that ran out of tokens may have unfinished JSON."""
        texts = [
            (call.arguments, schema, f"the call to {call.name[:64]!r}", "tools")
            for call in join_calls(self._calls)
            if (schema := self._schemas.parameters.get(call.name))
        ]
        if self._schemas.content is not None and not self._calls:
            content = "".join(self._content)
            if self._reasoning and not self._reasoning.is_separate:
                content = content.partition(self._reasoning.tags.end)[2]
            texts.append((content, self._schemas.content, "response_format", "response_format"))
        for text, schema, purpose, param in texts:
            if (not is_out_of_tokens or _is_whole(text)) and (fault := find_fault(schema, text)):
                message = f"the JSON that the model wrote for {purpose} {fault}"
                raise RequestError(message, param=param, code="json_validate_failed")


def _is_whole(text: str) -> bool:
    try:
        return not isinstance(json.loads(text), int | float)  # which may have lost digits
    except (ValueError, RecursionError):
        return False
