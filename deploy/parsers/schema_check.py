"""Validates a finished completion's JSON, since a grammar may enforce only part of a schema."""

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
    parameters: dict[str, JsonObject]  # by the name of each strict tool

    def __bool__(self) -> bool:
        return self.content is not None or bool(self.parameters)


class SchemaCheck:
    """Collects one choice's content and calls, and validates them at the end."""

    def __init__(self, schemas: StrictSchemas, spec: OutputSpec) -> None:
        self._schemas, self._reasoning = schemas, spec.reasoning
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    def add(self, events: Sequence[Event]) -> None:
        self._content += (event.text for event in events if isinstance(event, TextDelta))
        self._calls += (event for event in events if isinstance(event, ToolCall))

    def run(self, is_out_of_tokens: bool) -> None:
        """Call it in a thread.

        Only a completion that ran out of tokens may have unfinished JSON.
        """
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
        return not isinstance(json.loads(text), int | float)  # a number may have been cut short
    except (ValueError, RecursionError):
        return False
