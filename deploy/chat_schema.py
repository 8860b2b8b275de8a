"""What a chat request is made of: messages, tools, and the format of the answer."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag, model_validator

from eyrie.cluster.errors import suggest
from eyrie.deploy.image_schema import ImagePart
from eyrie.deploy.lenient import Lenient

MAX_PARTS = 10_000
MAX_TOOLS = 256

# Else every bad item of a list gets an error object, hundreds of times the size of the item.
FAIL_FAST = Field(fail_fast=True)

JsonObject = dict[str, Any]


def _refuse_unknown(fields: object, *known: str) -> None:
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name not in known and value is not None:
            raise ValueError(describe_unsupported(str(name), known))


def describe_unsupported(name: str, known: Iterable[str] = ()) -> str:
    return f"the field {name[:64]!r} is not supported{suggest(name, known)}"


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Lenient):
    name: str
    arguments: str | JsonObject = "{}"


class PastCall(Lenient):
    """A call that the assistant made earlier in the conversation."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: object) -> object:
    if isinstance(content, str) or content == []:
        return [{"type": "text", "text": content or ""}]
    return list(map(_refusal_as_text, content)) if isinstance(content, list) else content


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        FAIL_FAST,
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
        Field(validate_default=True, default=""),
    ]
    name: str | None = None
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another spelling of it

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: object) -> object:
        """Clients send back whatever they were given, so most unknown keys must pass."""
        if not isinstance(fields, dict):
            return fields
        for name in "audio", "function_call", "images", "partial", "prefix":
            if fields.get(name):
                raise ValueError(describe_unsupported(name))
        if fields.get("content") is None and fields.get("role") != "assistant":
            _refuse_unknown(fields, *cls.model_fields)
        refusal = fields.get("refusal")
        return fields | {"content": refusal} if refusal and not fields.get("content") else fields


def _limit_parts(messages: object) -> object:
    """Validation holds the interpreter's lock, so its work must be bounded."""
    if isinstance(messages, list) and sum(map(_count_parts, messages[: MAX_PARTS + 1])) > MAX_PARTS:
        raise ValueError(f"the conversation has more than {MAX_PARTS:,} parts")
    return messages


def _count_parts(message: object) -> int:
    lists = map(message.get, ("content", "tool_calls")) if isinstance(message, dict) else ()
    return max(1, sum(len(parts) for parts in lists if isinstance(parts, list)))


Messages = Annotated[
    list[ChatMessage], FAIL_FAST, BeforeValidator(_limit_parts), Field(min_length=1)
]


class Function(Lenient):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_misnamed_parameters(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("parameters") is None:
            _refuse_unknown(fields, *cls.model_fields)
        return fields


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], FAIL_FAST, Field(max_length=MAX_TOOLS)]


class FunctionName(BaseModel):
    name: str


class NamedTool(Lenient):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")]
    | Annotated[NamedTool, Tag("<named>")],
    Discriminator(lambda choice: "<mode>" if isinstance(choice, str) else "<named>"),
]


class _Format(Lenient):
    """A `name`, `description` and `strict` have no effect: a schema is always enforced."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_keys(cls, fields: object) -> object:
        own = (field.alias or name for name, field in cls.model_fields.items())
        _refuse_unknown(fields, *own, "name", "description", "strict")
        return fields


class NamedSchema(_Format):
    content: JsonObject = Field({}, alias="schema")


class ResponseFormat(_Format):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    bare_schema: JsonObject | None = Field(None, alias="schema")  # llama.cpp's spelling

    @model_validator(mode="after")
    def _check_it_has_a_schema(self) -> Self:
        has_schema = self.json_schema is not None or self.bare_schema is not None
        if self.type == "json_schema" and not has_schema:
            raise ValueError("the type json_schema needs the field json_schema")
        if self.type == "text" and has_schema:
            raise ValueError("a schema needs the type json_schema")
        return self

    @property
    def wanted(self) -> JsonObject | None:
        """The schema that the answer is to satisfy, or None for free text."""
        if self.type == "text":
            return None
        given = self.json_schema.content if self.json_schema else self.bare_schema
        return given or {"type": "object"}
