"""Works out what a request's completion may contain, in the format that the model writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.chat.conversation import Conversation, ToolDefinition
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.parsers.blocks.grammar import write_block_grammar
from eyrie.deploy.parsers.blocks.parser import BlockParser, BlockSplitter
from eyrie.deploy.parsers.controls import Control
from eyrie.deploy.parsers.detection import (
    THINK_TAGS,
    find_block_format,
    find_reasoning_tags,
    find_tool_format,
)
from eyrie.deploy.parsers.grammar import write_grammar
from eyrie.deploy.parsers.output_parser import (
    ContentAndCallMatchers,
    OutputParser,
    PlainTextParser,
    ReasoningAndCallParser,
    ReasoningSplitter,
    StopSplitter,
)
from eyrie.deploy.parsers.output_spec import BlockSpec, OutputSpec, ReasoningSpec, ToolCallSpec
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
from eyrie.deploy.structured.text_grammar import TextGrammar
from eyrie.deploy.structured.validator import check_schema

_NUM_ENDING_TOKENS = 32  # enough for a tag and its whitespace, even at one token per byte
_NO_PARAMETERS: JsonObject = {"additionalProperties": False}


@dataclass(frozen=True)
class OutputConstraints:
    grammar: str | None  # Lark for the whole completion except its end token; None for free text
    markers: Mapping[int, str]  # the tokens that the parser looks for, and its text for each
    spec: OutputSpec
    schemas: StrictSchemas
    matchers: ContentAndCallMatchers | None

    # Each choice gets its own parser, splitter and check.

    def parser(self) -> OutputParser:
        if self.spec.blocks:
            return BlockParser(self.spec)
        is_plain = not (self.spec.reasoning or self.spec.calls)
        return PlainTextParser() if is_plain else ReasoningAndCallParser(self.spec, self.matchers)

    def splitter(self) -> StopSplitter | None:
        if self.spec.blocks:
            return BlockSplitter(self.spec)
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
        self._blocks = blocks = find_block_format(settings, template, words)
        self._tool_format = find_tool_format(settings.tool_call_parser, template, words, blocks)
        # Blocks have no tags, but reasoning that is left in the content needs some.
        self._template_tags = (
            THINK_TAGS if blocks else find_reasoning_tags(settings.reasoning_parser, template)
        )
        self._vocabulary_tags = find_reasoning_tags(settings.reasoning_parser, words)
        self._separates_reasoning = settings.reasoning_parser != "none"

    def constraints_for(
        self,
        conversation: Conversation | None,
        content_format: JsonObject | TextGrammar | None,
        prompt_ids: Sequence[int],
    ) -> OutputConstraints:
        """Raises `RequestError` for a schema or a tool that cannot be enforced."""
        content, schema = _compile_content(content_format)
        spec, parameters = OutputSpec(content=content), dict[str, JsonObject]()
        if conversation:
            spec, parameters = self._with_calls(spec, conversation)
            ending_ids = list(prompt_ids[-_NUM_ENDING_TOKENS:])
            ending = self._tokenizer.decode(ending_ids, skip_special_tokens=False).rstrip()
            spec = replace(
                spec, reasoning=self._reasoning_spec(spec, ending), blocks=self._block_spec(ending)
            )
            if conversation.continue_final_message:
                spec = _within_content(spec)
        if spec.blocks:
            grammar = write_block_grammar(spec, spec.blocks, self._grammar_ids)
            markers = _by_id(spec.blocks.format.controls, self._grammar_ids)
        else:
            grammar = write_grammar(spec, self._grammar_ids)
            markers = _by_id({word: word for word in spec.words}, self._special_ids)
        schemas = StrictSchemas(schema, parameters)
        return OutputConstraints(grammar, markers, spec, schemas, _compile_matchers(spec))

    def _block_spec(self, ending: str) -> BlockSpec | None:
        if self._blocks is None:
            return None
        return BlockSpec(self._blocks, ending.endswith(self._blocks.tokens[Control.START]))

    def _reasoning_spec(self, spec: OutputSpec, ending: str) -> ReasoningSpec | None:
        # A model that never reasons may share its vocabulary with one that does. If a grammar
        # denies such a model the token that it wants, it must not be offered a reasoning tag
        # instead.
        tags = self._template_tags or (self._vocabulary_tags if spec.allows_free_text else None)
        if tags is None:
            return None
        has_begun = ending.endswith(tags.start + tags.label)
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
                "tools is not supported for this model, whose chat template writes no calls in a "
                "known format; if the model can write one, name that with --tool-call-parser, "
                "or give a --chat-template that has tools",
                param="tools",
            )
        if choice == "none":
            banned = ToolCallSpec(tool_format, {each.name: Shape() for each in tools})
            return replace(spec, banned_calls=banned), {}
        if isinstance(spec.content, TextGrammar):
            message = f"a {spec.content.kind} in response_format needs a tool_choice of 'none'"
            raise RequestError(message, param="response_format")
        if conversation.named_tool:
            tools = [each for each in tools if each.name == conversation.named_tool]
        deadline = CompileDeadline("tools")
        compiled = {each.name: _compile_parameters(each, deadline) for each in tools}
        shapes = {name: shape for name, (shape, _) in compiled.items()}
        schemas = {name: schema for name, (_, schema) in compiled.items() if schema is not None}
        is_parallel = conversation.parallel_tool_calls and not conversation.named_tool
        readers = {name: tool_format.make_reader(shape) for name, shape in shapes.items()}
        calls = ToolCallSpec(tool_format, shapes, choice != "auto", is_parallel, readers)
        content = None if calls.is_required else spec.content
        return replace(spec, calls=calls, content=content), schemas


def _within_content(spec: OutputSpec) -> OutputSpec:
    """For a completion that continues a message's text, and so is past its reasoning."""
    if spec.blocks is None:
        return replace(spec, reasoning=None)
    if spec.content is not None or spec.calls or spec.banned_calls:
        raise RequestError(
            "continue_final_message (prefill) cannot be used with tools or structured output for "
            "this model, whose grammar covers whole blocks",
            param="continue_final_message",
        )
    return spec


def _by_id(texts: Mapping[str, str], token_ids: Mapping[str, int]) -> dict[int, str]:
    return {token_ids[word]: text for word, text in texts.items() if word in token_ids}


def _compile_content(
    given: JsonObject | TextGrammar | None,
) -> tuple[Shape | TextGrammar | None, JsonObject | None]:
    """The shape for the grammar, and the schema for the check."""
    if given is None or isinstance(given, TextGrammar):
        return given, None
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
