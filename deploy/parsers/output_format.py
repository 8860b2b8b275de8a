"""Decides the form of each request's answer, in the way that the served model writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from eyrie.cluster.errors import RequestError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody
from eyrie.deploy.api.protocol.messages import Function, JsonObject, NamedTool
from eyrie.deploy.parsers.detection import find_call_format, find_reasoning_tags
from eyrie.deploy.parsers.grammar import write_grammar
from eyrie.deploy.parsers.output_parser import (
    ContentAndCallMatchers,
    PlainReader,
    Reader,
    ReasoningSplitter,
    SortingReader,
)
from eyrie.deploy.parsers.output_spec import Calls, Plan, Reasoning
from eyrie.deploy.parsers.schema_check import AnswerCheck, StrictSchemas
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema.limits import Budget, Deadline, SchemaError, check_size
from eyrie.deploy.structured.json_schema.normalize import normalise
from eyrie.deploy.structured.json_schema.shape_builder import build_arguments, build_content
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.validator import check_schema

_NUM_ENDING_TOKENS = 32  # enough for a tag and its blank lines, even at a token for each byte
_NO_PARAMETERS: JsonObject = {"additionalProperties": False}


@dataclass(frozen=True)
class AnswerForm:
    grammar: str | None  # Lark for the whole answer but its end token; None if it is free
    markers: frozenset[int]  # the special tokens that the reader must be given spelt out
    plan: Plan
    schemas: StrictSchemas
    matchers: ContentAndCallMatchers | None

    # Each choice has one of each of these.

    def reader(self) -> Reader:
        is_plain = not (self.plan.reasoning or self.plan.calls)
        return PlainReader() if is_plain else SortingReader(self.plan, self.matchers)

    def splitter(self) -> ReasoningSplitter | None:
        return ReasoningSplitter(self.plan.reasoning) if self.plan.reasoning else None

    def check(self) -> AnswerCheck | None:
        return AnswerCheck(self.schemas, self.plan) if self.schemas else None


class Dialect:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None, settings: Settings) -> None:
        added = tokenizer.get_added_tokens_decoder().items()
        self._tokenizer = tokenizer
        self._special_ids = {token.content: at for at, token in added if token.special}
        # llguidance takes every added token in angle brackets for a special one.
        self._grammar_ids = self._special_ids | {
            token.content: at for at, token in added if token.content[0] + token.content[-1] == "<>"
        }
        template, words = chat_template or "", {token.content for _, token in added}
        self._call_format = find_call_format(settings.tool_call_parser, template, words)
        self._template_tags = find_reasoning_tags(template)
        self._vocabulary_tags = find_reasoning_tags(words)
        self._keeps_reasoning_apart = settings.reasoning_parser != "none"

    def form(self, body: ChatBody | CompletionBody, prompt_ids: Sequence[int]) -> AnswerForm:
        """Raises RequestError for what cannot be honoured."""
        content, schema = _compile_content(body.response_format.wanted)
        plan, parameters = Plan(content=content), dict[str, JsonObject]()
        if isinstance(body, ChatBody):
            plan, parameters = self._with_calls(plan, body)
            plan = replace(plan, reasoning=self._plan_reasoning(plan, prompt_ids))
        markers = frozenset(self._special_ids[w] for w in plan.words if w in self._special_ids)
        grammar, schemas = write_grammar(plan, self._grammar_ids), StrictSchemas(schema, parameters)
        return AnswerForm(grammar, markers, plan, schemas, _compile_matchers(plan))

    def _plan_reasoning(self, plan: Plan, prompt_ids: Sequence[int]) -> Reasoning | None:
        # A model that never reasons may share its vocabulary with one that does. Where a grammar
        # denies it the word that it wants, it must not be offered a tag instead.
        tags = self._template_tags or (self._vocabulary_tags if plan.allows_free_text else None)
        if tags is None:
            return None
        ending_ids = list(prompt_ids[-_NUM_ENDING_TOKENS:])
        ending = self._tokenizer.decode(ending_ids, skip_special_tokens=False).rstrip()
        has_begun = ending.endswith(tags.start)
        would_spoil_json = plan.content is not None and not self._keeps_reasoning_apart
        if ending.endswith(tags.end) or (would_spoil_json and not has_begun):
            return None
        return Reasoning(tags, has_begun, self._keeps_reasoning_apart)

    def _with_calls(self, plan: Plan, body: ChatBody) -> tuple[Plan, dict[str, JsonObject]]:
        """It also returns the schemas of the strict tools."""
        choice, functions = body.tool_choice, [tool.function for tool in body.tools]
        check_size([function.parameters for function in functions], "tools")
        form = self._call_format
        if not functions or (choice == "none" and form is None):
            return plan, {}
        if form is None:
            raise RequestError(
                "tools is not supported for this model, whose chat template writes calls in an "
                "unknown format; if it can write a known one, name that with --tool-call-parser",
                param="tools",
            )
        if choice == "none":
            banned = Calls(form, {each.name: Shape() for each in functions})
            return replace(plan, banned_calls=banned), {}
        if isinstance(choice, NamedTool):
            functions = [each for each in functions if each.name == choice.function.name]
        deadline = Deadline("tools")
        compiled = {each.name: _compile_parameters(each, deadline) for each in functions}
        shapes = {name: shape for name, (shape, _) in compiled.items()}
        schemas = {name: schema for name, (_, schema) in compiled.items() if schema is not None}
        is_parallel = body.parallel_tool_calls and not isinstance(choice, NamedTool)
        return replace(plan, calls=Calls(form, shapes, choice != "auto", is_parallel)), schemas


def _compile_content(given: JsonObject | None) -> tuple[Shape | None, JsonObject | None]:
    """The shape for the grammar, and the schema for the check."""
    if given is None:
        return None, None
    check_size([given], "response_format")
    budget = Budget(Deadline("response_format"))
    try:
        schema = normalise(given, budget, is_strict=True)
        shape = build_content(schema, budget)
        check_schema(schema, budget.deadline)
    except SchemaError as error:
        message = f"the schema in response_format cannot be compiled: {error}"
        raise RequestError(message, param="response_format") from None
    return shape, schema


def _compile_parameters(function: Function, deadline: Deadline) -> tuple[Shape, JsonObject | None]:
    """The shape for the grammar, and the schema for the check if the tool is strict."""
    given = _NO_PARAMETERS if function.parameters is None else function.parameters
    budget, is_strict = Budget(deadline), function.strict
    try:
        schema = normalise(given if is_strict else given | {"type": "object"}, budget, is_strict)
        shape = build_arguments(schema, budget, is_strict)
        if is_strict:
            check_schema(schema, deadline)
    except SchemaError as error:
        message = f"the parameters of {function.name[:64]!r} cannot be compiled: {error}"
        raise RequestError(message, param="tools") from None
    return shape, schema if is_strict else None


def _compile_matchers(plan: Plan) -> ContentAndCallMatchers | None:
    calls = plan.calls
    if plan.content is None or calls is None or calls.format.needs_opener:
        return None
    plans = Plan(content=plan.content), Plan(calls=replace(calls, is_required=True))
    return ContentAndCallMatchers(
        *(ByteMatcher.of_grammar(write_grammar(each, {}) or "") for each in plans)
    )
