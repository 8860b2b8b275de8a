"""The parts of a Messages request beside its messages, each with its meaning in a chat request."""

import json
from typing import Literal, Self

from pydantic import Field, model_validator

from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import describe_unsupported
from eyrie.deploy.json_values import JsonObject


class SystemBlock(RequestModel):
    type: Literal["text"]
    text: str


class CustomTool(RequestModel):
    """A tool that the request defines and the client runs."""

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: JsonObject
    input_examples: list[JsonObject] = Field([], fail_fast=True)
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_tools(cls, fields: object) -> object:
        match fields:
            case {"type": str(kind)} if kind != "custom":
                raise ValueError(
                    f"a tool of type {kind[:64]!r} is not supported; "
                    "define the tool with an input_schema, and run it in the client"
                )
            case {"defer_loading": True}:
                raise ValueError(describe_unsupported("defer_loading"))
            case {"allowed_callers": list(callers)} if "direct" not in callers:
                raise ValueError("allowed_callers must have 'direct', since no code runs here")
        return fields

    def as_function(self) -> JsonObject:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
        lines = [self.description, *(f"Example input: {example}" for example in examples)]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, lines)) or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"function": function}


class ToolUseChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_it_has_a_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type 'tool' needs the name of a tool")
        return self

    def as_tool_choice(self) -> str | JsonObject:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(RequestModel):
    """`display` has no effect."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class JsonFormat(RequestModel):
    type: Literal["json_schema"]
    content: JsonObject = Field(alias="schema")

    def as_response_format(self) -> JsonObject:
        return {"type": "json_schema", "schema": self.content}


class OutputConfig(RequestModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JsonFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_budget(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("task_budget"):
            raise ValueError(describe_unsupported("task_budget"))
        return fields
