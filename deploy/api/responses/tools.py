"""A request's tools. The model knows only functions, so each of the others is shown as one."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, Tag

from eyrie.deploy.api.protocol.lenient import RequestModel
from eyrie.deploy.api.protocol.messages import FAIL_FAST, MAX_TOOLS, Function
from eyrie.deploy.api.protocol.other_fields import note_ignored

_Name = Annotated[str, Field(min_length=1, max_length=256)]
_WEB_SEARCH = "web_search", "web_search_preview"


class Callee(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class FunctionTool(Function):
    type: Literal["function"] = "function"

    def as_function(self) -> Function:
        return self


class InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class FreeformTool(RequestModel):
    """Its input is one text. The model is shown that text's grammar, but is not held to it."""

    type: Literal["custom"]
    name: _Name
    description: str = ""
    format: InputFormat = InputFormat()

    def as_function(self) -> Function:
        about = "The tool's whole input, as plain text."
        if self.format.definition:
            about += (
                f" It must match this {self.format.syntax or 'grammar'}:\n{self.format.definition}"
            )
        parameters = {
            "type": "object",
            "properties": {"input": {"type": "string", "description": about}},
            "required": ["input"],
            "additionalProperties": False,
        }
        return Function(name=self.name, description=self.description or None, parameters=parameters)


def _of_type(*kinds: str) -> BeforeValidator:
    def check(tool: object) -> object:
        if not isinstance(tool, dict):
            raise ValueError("a tool must be an object with a type and a name")
        if (kind := tool.get("type") or "function") not in kinds:
            raise ValueError(
                f"the type {str(kind)[:64]!r} is not supported; Eyrie runs no tools itself, and "
                f"the types here are {', '.join(kinds)}"
            )
        if tool.get("function"):
            raise ValueError("move the keys of 'function' up beside 'type'")
        return tool | {"type": kind}

    return BeforeValidator(check)


_BY_TYPE = Discriminator(lambda tool: f"<{tool['type'] if isinstance(tool, dict) else tool.type}>")
_Function = Annotated[FunctionTool, Tag("<function>")]
_Freeform = Annotated[FreeformTool, Tag("<custom>")]
_Member = Annotated[_Function | _Freeform, _BY_TYPE, _of_type("function", "custom")]


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: _Name
    description: str = Field("", max_length=1 << 16)
    tools: Annotated[list[_Member], FAIL_FAST] = Field(max_length=MAX_TOOLS)


def _without_web_search(tools: object) -> object:
    """Codex offers it unasked. A response lists only the tools that the model was given."""
    if not isinstance(tools, list):
        return tools
    kept = [t for t in tools if not (isinstance(t, dict) and t.get("type") in _WEB_SEARCH)]
    if len(kept) < len(tools):
        note_ignored("tool", "web_search")
    return kept


_Tool = Annotated[
    _Function | _Freeform | Annotated[Namespace, Tag("<namespace>")],
    _BY_TYPE,
    _of_type("function", "custom", "namespace"),
]
Tools = Annotated[
    list[_Tool], FAIL_FAST, Field(max_length=MAX_TOOLS), BeforeValidator(_without_web_search)
]


class NamedChoice(RequestModel):
    type: Literal["function", "custom"] = "function"
    name: str


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")]
    | Annotated[NamedChoice, _of_type("function", "custom"), Tag("<named>")],
    Discriminator(lambda choice: "<mode>" if isinstance(choice, str) else "<named>"),
]


def as_functions(
    tools: Sequence[FunctionTool | FreeformTool | Namespace], namespace: str | None = None
) -> Iterator[tuple[Callee, Function]]:
    for tool in tools:
        if not isinstance(tool, Namespace):
            callee = Callee(tool.name, namespace, tool.type == "custom")
            yield callee, tool.as_function().model_copy(update={"name": callee.function_name})
            continue
        preface = tool.description  # said once, with the first of its tools
        for callee, function in as_functions(tool.tools, tool.name):
            function.description = (
                "\n\n".join(filter(None, (preface, function.description))) or None
            )
            preface = ""
            yield callee, function
