"""Works out what a request's completion may contain, in the format that the model writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import Conversation, ToolDefinition
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.detection import find_reasoning_tags, find_tool_format
from eyrie.deploy.parsers.grammar import write_grammar
from eyrie.deploy.parsers.output_parser import (
    ContentAndCallMatchers,
    OutputParser,
    PlainTextParser,
    ReasoningAndCallParser,
    ReasoningSplitter,
)
from eyrie.deploy.parsers.output_spec import OutputSpec, ReasoningSpec, ToolCallSpec
from eyrie.deploy.parsers.schema_check import SchemaCheck, StrictSchemas
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema.limits import (
    CompileDeadline,
    SchemaBudget,
    SchemaError,
    check_size,
)
from eyrie.deploy.structured.json_schema.normalize import normalize
from eyrie.deploy.structured.json_schema.shape_builder import build_arguments, build_content
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.validator import check_schema

_NUM_ENDING_TOKENS = 32  # enough for a tag and its whitespace, even at one token per byte
_NO_PARAMETERS: JsonObject = {"additionalProperties": False}


@dataclass(frozen=True)
class OutputConstraints:
    grammar: str | None  # Lark for the whole completion except its end token; None for free text
    markers: frozenset[int]  # the special tokens that the parser must be given as text
    spec: OutputSpec
    schemas: StrictSchemas
    matchers: ContentAndCallMatchers | None

    # Each choice gets its own parser, splitter and check.

    def parser(self) -> OutputParser:
        is_plain = not (self.spec.reasoning or self.spec.calls)
        return PlainTextParser() if is_plain else ReasoningAndCallParser(self.spec, self.matchers)

    def splitter(self) -> ReasoningSplitter | None:
        return ReasoningSplitter(self.spec.reasoning) if self.spec.reasoning else None

    def check(self) -> SchemaCheck | None:
        return SchemaCheck(self.schemas, self.spec) if self.schemas else None


class OutputFormat:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None, settings: Settings) -> None:
        added = tokenizer.get_added_tokens_decoder().items()
        self._tokenizer = tokenizer
        self._special_ids = {token.content: at for at, token in added if token.special}
        # llguidance takes every added token in angle brackets for a special one.
        self._grammar_ids = self._special_ids | {
            token.content: at for at, token in added if token.content[0] + token.content[-1] == "<>"
        }
        template, words = chat_template or "", {token.content for _, token in added}
        self._tool_format = find_tool_format(settings.tool_call_parser, template, words)
        self._template_tags = find_reasoning_tags(template)
        self._vocabulary_tags = find_reasoning_tags(words)
        self._separates_reasoning = settings.reasoning_parser != "none"

    def constraints_for(
        self,
        conversation: Conversation | None,
        json_schema: JsonObject | None,
        prompt_ids: Sequence[int],
    ) -> OutputConstraints:
        """Raises `RequestError` for a schema or a tool that cannot be enforced."""
        content, schema = _compile_content(json_schema)
        spec, parameters = OutputSpec(content=content), dict[str, JsonObject]()
        if conversation:
            spec, parameters = self._with_calls(spec, conversation)
            spec = replace(spec, reasoning=self._reasoning_spec(spec, prompt_ids))
        markers = frozenset(self._special_ids[w] for w in spec.words if w in self._special_ids)
        grammar, schemas = write_grammar(spec, self._grammar_ids), StrictSchemas(schema, parameters)
        return OutputConstraints(grammar, markers, spec, schemas, _compile_matchers(spec))

    def _reasoning_spec(self, spec: OutputSpec, prompt_ids: Sequence[int]) -> ReasoningSpec | None:
        # A model that never reasons may share its vocabulary with one that does. If a grammar
        # denies such a model the token that it wants, it must not be offered a reasoning tag
        # instead.
        tags = self._template_tags or (self._vocabulary_tags if spec.allows_free_text else None)
        if tags is None:
            return None
        ending_ids = list(prompt_ids[-_NUM_ENDING_TOKENS:])
        ending = self._tokenizer.decode(ending_ids, skip_special_tokens=False).rstrip()
        has_begun = ending.endswith(tags.start)
        would_spoil_json = spec.content is not None and not self._separates_reasoning
        if ending.endswith(tags.end) or (would_spoil_json and not has_begun):
            return None
        return ReasoningSpec(tags, has_begun, self._separates_reasoning)

    def _with_calls(
        self, spec: OutputSpec, conversation: Conversation
    ) -> tuple[OutputSpec, dict[str, JsonObject]]:
        """Returns the spec with the tools added, and the schemas of the strict tools."""
        choice, tools = conversation.tool_choice, conversation.tools
        check_size([tool.parameters for tool in tools], "tools")
        tool_format = self._tool_format
        if not tools or (choice == "none" and tool_format is None):
            return spec, {}
        if tool_format is None:
            raise RequestError(
                "tools is not supported for this model, whose chat template writes calls in an "
                "unknown format; if it can write a known one, name that with --tool-call-parser",
                param="tools",
            )
        if choice == "none":
            banned = ToolCallSpec(tool_format, {each.name: Shape() for each in tools})
            return replace(spec, banned_calls=banned), {}
        if conversation.named_tool:
            tools = [each for each in tools if each.name == conversation.named_tool]
        deadline = CompileDeadline("tools")
        compiled = {each.name: _compile_parameters(each, deadline) for each in tools}
        shapes = {name: shape for name, (shape, _) in compiled.items()}
        schemas = {name: schema for name, (_, schema) in compiled.items() if schema is not None}
        is_parallel = conversation.parallel_tool_calls and not conversation.named_tool
        return replace(
            spec, calls=ToolCallSpec(tool_format, shapes, choice != "auto", is_parallel)
        ), schemas


def _compile_content(given: JsonObject | None) -> tuple[Shape | None, JsonObject | None]:
    """The shape for the grammar, and the schema for the check."""
    if given is None:
        return None, None
    check_size([given], "response_format")
    budget = SchemaBudget(CompileDeadline("response_format"))
    try:
        schema = normalize(given, budget, is_strict=True)
        shape = build_content(schema, budget)
        check_schema(schema, budget.deadline)
    except SchemaError as error:
        message = f"the schema in response_format cannot be compiled: {error}"
        raise RequestError(message, param="response_format") from None
    return shape, schema


def _compile_parameters(
    tool: ToolDefinition, deadline: CompileDeadline
) -> tuple[Shape, JsonObject | None]:
    """The shape for the grammar, and the schema for the check if the tool is strict."""
    given = _NO_PARAMETERS if tool.parameters is None else tool.parameters
    budget, is_strict = SchemaBudget(deadline), tool.is_strict
    try:
        schema = normalize(given if is_strict else given | {"type": "object"}, budget, is_strict)
        shape = build_arguments(schema, budget, is_strict)
        if is_strict:
            check_schema(schema, deadline)
    except SchemaError as error:
        message = f"the parameters of {tool.name[:64]!r} cannot be compiled: {error}"
        raise RequestError(message, param="tools") from None
    return shape, schema if is_strict else None


def _compile_matchers(spec: OutputSpec) -> ContentAndCallMatchers | None:
    calls = spec.calls
    if spec.content is None or calls is None or calls.format.needs_opener:
        return None
    specs = OutputSpec(content=spec.content), OutputSpec(calls=replace(calls, is_required=True))
    return ContentAndCallMatchers(
        *(ByteMatcher.of_grammar(write_grammar(each, {}) or "") for each in specs)
    )
