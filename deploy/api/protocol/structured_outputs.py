"""vLLM's `structured_outputs`, which was once spelt as the fields `guided_*`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import FAIL_FAST
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.text_grammar import MAX_CHARACTERS, TextGrammar

MAX_SCHEMA_CHARACTERS = 1 << 20


def _parse_text(schema: object) -> object:
    if isinstance(schema, str) and len(schema) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"a schema as text may have {MAX_SCHEMA_CHARACTERS:,} characters")
    return from_json(schema) if isinstance(schema, str) else schema


Schema = Annotated[JsonObject, BeforeValidator(_parse_text, JsonObject | str)]
Source = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]
Choices = Annotated[list[str], FAIL_FAST, Field(min_length=1, max_length=4096)]


class StructuredOutputs(RequestModel, extra="forbid"):
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None
    disable_fallback: bool = False  # there is no other backend to fall back on
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False

    @model_validator(mode="after")
    def _check_it_has_one(self) -> Self:
        kinds = self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    @property
    def wanted(self) -> JsonObject | TextGrammar:
        if self.regex:
            return TextGrammar("regex", [self.regex])
        if self.choice:
            return TextGrammar("choice", self.choice)
        if self.grammar:
            return TextGrammar("grammar", [self.grammar])
        return self.json_schema or {"type": "object"}
