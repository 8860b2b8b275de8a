"""Tells from a chat template how its model writes tool calls and reasoning."""

from collections.abc import Callable, Container

import jinja2

from eyrie.cluster.settings import ToolCallFormat
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.parsers.output_spec import ReasoningTags
from eyrie.deploy.parsers.tool_formats.base import ToolFormat
from eyrie.deploy.parsers.tool_formats.hermes import HERMES, is_hermes
from eyrie.deploy.parsers.tool_formats.llama import LLAMA, is_llama
from eyrie.deploy.parsers.tool_formats.mistral import (
    MISTRAL_ARGS,
    MISTRAL_LIST,
    is_mistral_args,
    is_mistral_list,
)
from eyrie.deploy.parsers.tool_formats.pythonic import PYTHONIC, is_pythonic

_CALL_FORMATS: list[tuple[Callable[[str], bool], ToolFormat]] = [
    (is_hermes, HERMES),
    (is_mistral_args, MISTRAL_ARGS),
    (is_mistral_list, MISTRAL_LIST),
    (is_pythonic, PYTHONIC),
    (is_llama, LLAMA),
]
_REASONING_TAGS = [ReasoningTags("<think>", "</think>"), ReasoningTags("[THINK]", "[/THINK]")]


def find_tool_format(
    asked: ToolCallFormat, template: str, added_tokens: Container[str]
) -> ToolFormat | None:
    """Returns None if the template has a format of its own that Eyrie does not know."""
    if not _knows_tools(template):
        return HERMES  # Eyrie then describes the tools in this format, whatever was asked
    if asked == "auto":
        return next((found for fits, found in _CALL_FORMATS if fits(template)), None)
    has_args = "[ARGS]" in (template if "[TOOL_CALLS]" in template else added_tokens)
    mistral = MISTRAL_ARGS if has_args else MISTRAL_LIST
    return {"hermes": HERMES, "llama3_json": LLAMA, "pythonic": PYTHONIC, "mistral": mistral}[asked]


def find_reasoning_tags(words: Container[str]) -> ReasoningTags | None:
    """`words` is a template, or the added tokens of a vocabulary."""
    return next((t for t in _REASONING_TAGS if t.start in words or t.end in words), None)


def _knows_tools(template: str) -> bool:
    try:
        return "tools" in ChatTemplate(template, {}, takes_parts=False).variables
    except jinja2.TemplateSyntaxError:
        return False
