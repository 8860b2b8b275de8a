"""Writes a whole completion's grammar: optional reasoning, and then text, JSON or tool calls."""

from collections.abc import Mapping

from eyrie.deploy.parsers.output_spec import OutputSpec, ReasoningSpec, ToolCallSpec
from eyrie.deploy.parsers.phrases import Phrase, spell_phrase, write_phrase
from eyrie.deploy.parsers.tool_formats.base import ToolFormat
from eyrie.deploy.structured.json_schema.grammar import write_json
from eyrie.deploy.structured.json_schema.shapes import Shape
from eyrie.deploy.structured.lark import Lark, either, literal
from eyrie.deploy.structured.text_grammar import TextGrammar


def write_grammar(spec: OutputSpec, token_ids: Mapping[str, int]) -> str | None:
    lark = Lark(token_ids)
    alternatives = [] if spec.content is None else [write_content(spec.content, lark)]
    if spec.calls:
        rules = _CallRules(spec.calls, lark)
        alternatives += ["TEXT?", *rules.after_text()] if spec.allows_free_text else rules.at_once()
    elif spec.banned_calls and spec.allows_free_text:
        alternatives.append(_write_text_without(spec.banned_calls, lark))
    if not alternatives:
        return None
    reasoning = _write_reasoning(spec.reasoning, spec, lark) if spec.reasoning else ""
    return lark.finish(f"{reasoning} {either(alternatives)}")


def write_content(content: Shape | TextGrammar, lark: Lark) -> str:
    return content.write(lark) if isinstance(content, TextGrammar) else write_json(content, lark)


def _write_reasoning(reasoning: ReasoningSpec, spec: OutputSpec, lark: Lark) -> str:
    start, end = reasoning.tags.start, reasoning.tags.end
    thoughts = lark.leading_to(end)
    if spec.calls and (mentions := lark.any_token_of(spec.calls.format.words)):
        thoughts = f"(TEXT? {either(mentions)})* {thoughts}"
    if spec.allows_free_text:
        opening, gap = lark.leading_to(start, lead="BLANKS"), ""
    else:
        opening, gap = lark.word(start), "GAP?"
    return f"{thoughts} {gap}" if reasoning.has_begun else f"({opening} {thoughts} {gap})?"


def _write_text_without(calls: ToolCallSpec, lark: Lark) -> str:
    fmt = calls.format
    beginnings = [f"TEXT? {literal(opener)}" for opener in fmt.openers]
    if not fmt.needs_opener:
        beginnings.append(_spell_head(fmt, either(map(literal, calls.names))))
    return f"{lark.text_without(beginnings)}?"


def _spell_head(fmt: ToolFormat, name: str) -> str:
    """The start of a call without an opener.

    It counts as text until its arguments are about to begin.
    """
    after = spell_phrase(fmt.after_name).removesuffix("BLANKS?")
    return f"BLANKS? {spell_phrase(fmt.opening + fmt.before_name)} {name} BLANKS? {after}"


class _CallRules:
    def __init__(self, calls: ToolCallSpec, lark: Lark) -> None:
        self._lark = lark
        self._format = fmt = calls.format
        self._gap = "GAP?" if fmt.has_gaps else ""
        self._arguments = {
            spelt: f"{fmt.write_arguments(calls.parameters[name], lark)} {self._gap}"
            for spelt, name in calls.names.items()
        }
        named = either(
            f"{literal(name)} {self._gap} {self._write(fmt.after_name)} {arguments}"
            for name, arguments in self._arguments.items()
        )
        call = lark.rule(f"{self._write(fmt.before_name)} {named}")
        end_of_call = self._write(fmt.after_arguments)
        others = f"({self._write(fmt.separator)} {call} {end_of_call})*"
        stops = [f"{token}?" for token in lark.any_token_of([fmt.stop_token])]
        closing = " ".join([self._write(fmt.closing), *stops])
        self._rest = f"{end_of_call} {others if calls.is_parallel else ''} {closing}"
        self._rest = self._rest.strip() and lark.rule(self._rest)
        self._calls = lark.rule(f"{self._write(fmt.opening)} {call} {self._rest}")

    def at_once(self) -> list[str]:
        fmt, lark = self._format, self._lark
        if fmt.needs_opener:
            return [f"{either(map(lark.word, fmt.openers))} {self._gap} {self._calls}"]
        # An optional opener is offered only if the model has a token for it.
        openers = lark.any_token_of(fmt.openers)
        return [self._calls, *(f"{opener} {self._gap} {self._calls}" for opener in openers)]

    def after_text(self) -> list[str]:
        fmt = self._format
        opened = f"{either(map(self._lark.leading_to, fmt.openers))} {self._gap} {self._calls}"
        return [opened] if fmt.needs_opener else [opened, self._without_opener()]

    def _without_opener(self) -> str:
        firsts = (
            f"{self._lark.trigger(_spell_head(self._format, literal(name)))} {self._gap} {rest}"
            for name, rest in self._arguments.items()
        )
        return f"{either(firsts)} {self._rest}"

    def _write(self, phrase: Phrase) -> str:
        return write_phrase(phrase, self._lark, self._gap)
