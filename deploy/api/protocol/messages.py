"""The parts of OpenAI's chat request: messages, tools and the response format."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from eyrie.cluster.errors import suggest
from eyrie.deploy.api.protocol import sdk_media, sdk_parts
from eyrie.deploy.api.protocol.file_parts import FilePart, VideoPart
from eyrie.deploy.api.protocol.image_parts import ImagePart
from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.json_values import JsonObject

MAX_PARTS = 10_000
MAX_TOOLS = 256

# Without this, each bad item of a list gets an error object hundreds of times its own size.
FAIL_FAST = Field(fail_fast=True)


def _refuse_unknown(fields: object, *known: str) -> None:
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name not in known and value is not None:
            raise ValueError(describe_unsupported(str(name), known))


def describe_unsupported(name: str, known: Iterable[str] = ()) -> str:
    return f"the field {name[:64]!r} is not supported{suggest(name, known)}"


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class MovedPart(TextPart):
    """Replaces a reasoning or call part that was moved, so later parts keep their index."""

    type: Literal["text"] = "text"
    text: str = ""


class ThoughtPart(TextPart):
    """A system message's thinking part, which keeps its place among the texts."""

    type: Literal["text"] = "text"


class GroupPart(TextPart):
    """A part that was read as the next `num_parts` parts, which all have its index."""

    type: Literal["text"] = "text"
    text: str = ""
    num_parts: int = 0


class ResultPart(GroupPart):
    """A tool's result that was sent as a part."""

    call_id: str


MediaPart = ImagePart | FilePart | VideoPart
Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]
_MEDIA_PART = TypeAdapter[MediaPart](Annotated[MediaPart, Field(discriminator="type")])


class CalledFunction(RequestModel):
    name: str
    arguments: str | JsonObject = "{}"


class PastCall(RequestModel):
    """A call that the assistant made earlier in the conversation."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: object) -> object:
    return [TextPart(type="text", text=content)] if isinstance(content, str) else content


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
        Field(validate_default=True, default=""),
    ]
    name: str | None = None
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = Field([])
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _standardise(cls, given: object) -> object:
        """Clients send back whatever they were given, so most unknown keys must pass."""
        if not isinstance(given, dict):
            return given
        if given.get("audio"):
            raise ValueError(sdk_media.NO_AUDIO)
        for name in "images", "partial", "prefix":
            if given.get(name):
                raise ValueError(describe_unsupported(name))
        if given.get("content") is None and given.get("role") != "assistant":
            _refuse_unknown(given, *cls.model_fields)
        fields = sdk_parts.read_message(given)
        return fields if isinstance(fields["content"], str) else _sort_parts(fields)


def _sort_parts(message: JsonObject) -> JsonObject:
    """Moves reasoning and calls from the content to their own fields, unless they are there too."""
    parts: list[Part] = []
    thoughts, calls = [], []
    for index, given in enumerate(message["content"]):
        try:
            is_ours = isinstance(given, TextPart | MediaPart)
            match part := given if is_ours else sdk_parts.read_part(given, message.get("role")):
                case sdk_parts.Thinking(text) if message.get("role") == "system":
                    part = ThoughtPart(text=text)
                case sdk_parts.Thinking(text):
                    thoughts.append(text)
                case sdk_parts.ToolUse():
                    calls.append(part.as_tool_call())
            parts += _as_own_parts(part)
        except ValueError as error:
            raise _part_error(index, error) from None
    return message | {
        "content": parts,
        "reasoning_content": message["reasoning_content"] or "".join(thoughts) or None,
        "tool_calls": sdk_parts.merge_calls(message["tool_calls"], calls),
    }


def _as_own_parts(part: object) -> list[Part]:
    """Returns one part, or several for a document, or a tool's result that holds images."""
    match part:
        case TextPart() | ImagePart() | FilePart() | VideoPart():
            return [part]
        case str():
            return [TextPart(type="text", text=part)]
        case sdk_media.Media(fields):
            return [_validate_media(fields)]
        case sdk_parts.Document(parts):
            own = [each for part in parts for each in _as_own_parts(part)]
            return [GroupPart(num_parts=len(own)), *own]
        case sdk_parts.ToolResult(call_id, [str(text)]):
            return [ResultPart(call_id=call_id, text=text)]
        case sdk_parts.ToolResult(call_id, parts):
            own = [each for part in parts for each in _as_own_parts(part)]
            return [ResultPart(call_id=call_id, num_parts=len(own)), *own]
    return [MovedPart()]


def _validate_media(fields: JsonObject) -> MediaPart:
    try:
        return _MEDIA_PART.validate_python(fields)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        if fault["type"] == "value_error":
            raise fault["ctx"]["error"] from None
        medium, key = fields["type"].removesuffix("_url"), fault["loc"][-1]
        raise ValueError(f"the {medium}'s {key!r} has a value that it cannot take") from None


def _part_error(index: int, error: ValueError) -> ValidationError:
    """An error at this part. pydantic puts the message's own path in front of it."""
    fault = InitErrorDetails(
        type="value_error", loc=("content", index), input=None, ctx={"error": error}
    )
    return ValidationError.from_exception_data("part", [fault])


def _limit_parts(messages: object) -> object:
    """Bound the number of parts, since validation holds the GIL."""
    parts = chain.from_iterable(map(_find_parts, messages)) if isinstance(messages, list) else ()
    if any(True for _ in islice(parts, MAX_PARTS, None)):
        raise ValueError(f"the conversation has more than {MAX_PARTS:,} parts")
    return messages


def _find_parts(value: object) -> Iterator[object]:
    """The innermost parts of a message or a part, or the value itself if it has none."""
    inner = sdk_parts.inner_parts(value)
    return chain.from_iterable(map(_find_parts, inner)) if inner else iter([value])


LIMIT_PARTS = BeforeValidator(_limit_parts)
Messages = Annotated[list[ChatMessage], FAIL_FAST, LIMIT_PARTS, Field(min_length=1)]


class Function(RequestModel):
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


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], FAIL_FAST, Field(max_length=MAX_TOOLS)]


class FunctionName(BaseModel):
    name: str


class NamedTool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")]
    | Annotated[NamedTool, Tag("<named>")],
    Discriminator(lambda choice: "<mode>" if isinstance(choice, str) else "<named>"),
]


class _Format(RequestModel):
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
        """The schema that the content must satisfy, or None for free text."""
        if self.type == "text":
            return None
        given = self.json_schema.content if self.json_schema else self.bare_schema
        return given or {"type": "object"}
