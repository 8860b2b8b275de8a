"""Writes the grammar of a completion in blocks."""

from collections.abc import Mapping

from eyrie.deploy.parsers.controls import Control
from eyrie.deploy.parsers.grammar import write_content
from eyrie.deploy.parsers.output_spec import BlockSpec, OutputSpec, ToolCallSpec
from eyrie.deploy.parsers.phrases import write_phrase
from eyrie.deploy.structured.lark import Lark, either, literal


def write_block_grammar(
    spec: OutputSpec, blocks: BlockSpec, token_ids: Mapping[str, int]
) -> str | None:
    if spec.content is None and not (spec.calls or spec.banned_calls):
        return None
    lark = Lark(token_ids)
    token = {control: lark.word(word) for control, word in blocks.format.tokens.items()}
    then = f"{token[Control.END]} {token[Control.START]}"
    thinking = f"{token[Control.THINKING]} TEXT?"
    call = _write_call(spec.calls, token[Control.CALL], lark) if spec.calls else None
    is_parallel = spec.calls is not None and spec.calls.is_parallel

    if spec.allows_free_text:
        # A block's kind comes after its START. Were only a call allowed there, a model that had
        # more to say would have to make one up.
        prose = [thinking, f"{token[Control.TEXT]} TEXT?"]
        last = either([*prose, call] if call else prose)
        body = f"({last if is_parallel else either(prose)} {then})* {last}"
    else:
        answers = []
        if spec.content is not None:
            answers.append(f"{token[Control.TEXT]} {write_content(spec.content, lark)}")
        if call:
            answers.append(f"{call} ({then} {call})*" if is_parallel else call)
        # Only one, or a model that is denied its text could go on thinking instead.
        body = f"({thinking} {then})? {either(answers)}" if spec.reasoning else either(answers)
    start = "" if blocks.has_begun else token[Control.START]
    return lark.finish(f"{start} {body} {token[Control.END]}?")


def _write_call(calls: ToolCallSpec, kind: str, lark: Lark) -> str:
    """The tool's name before the kind is optional, but must be the one in the payload."""
    fmt = calls.format
    gap = "GAP?" if fmt.has_gaps else ""
    named = (
        f"{literal(name)}? {kind} {gap} "
        f"{write_phrase((*fmt.before_name, spelt, *fmt.after_name), lark, gap)} "
        f"{fmt.write_arguments(calls.parameters[name], lark)}"
        for spelt, name in calls.names.items()
    )
    return lark.rule(f"{either(named)} {gap} {write_phrase(fmt.after_arguments, lark, gap)}")
