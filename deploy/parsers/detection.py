"""Tells from a chat template how its model writes tool calls and reasoning."""

from collections.abc import Callable, Container

import jinja2

from eyrie.cluster.errors import StartupError
from eyrie.cluster.settings import ReasoningFormat, Settings, ToolCallFormat
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.parsers.output_spec import ReasoningTags
from eyrie.deploy.parsers.tool_formats.base import ToolFormat
from eyrie.deploy.parsers.tool_formats.block_format import BlockFormat
from eyrie.deploy.parsers.tool_formats.gemma4 import GEMMA4, is_gemma4
from eyrie.deploy.parsers.tool_formats.hermes import HERMES, is_hermes
from eyrie.deploy.parsers.tool_formats.inkling import INKLING, is_inkling
from eyrie.deploy.parsers.tool_formats.llama import LLAMA, is_llama
from eyrie.deploy.parsers.tool_formats.mistral import (
    MISTRAL_ARGS,
    MISTRAL_LIST,
    is_mistral_args,
    is_mistral_list,
)
from eyrie.deploy.parsers.tool_formats.pythonic import PYTHONIC, is_pythonic
from eyrie.deploy.parsers.tool_formats.qwen_xml import QWEN_XML, is_qwen_xml

_CALL_FORMATS: list[tuple[Callable[[str], bool], ToolFormat]] = [
    (is_hermes, HERMES),
    (is_qwen_xml, QWEN_XML),
    (is_gemma4, GEMMA4),
    (is_mistral_args, MISTRAL_ARGS),
    (is_mistral_list, MISTRAL_LIST),
    (is_pythonic, PYTHONIC),
    (is_llama, LLAMA),
]
_BLOCK_FORMATS = {"inkling": (is_inkling, INKLING)}

THINK_TAGS = ReasoningTags("<think>", "</think>")
_REASONING_TAGS = {
    "qwen3": THINK_TAGS,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "gemma4": ReasoningTags("<|channel>", "<channel|>", label="thought"),
}


def find_block_format(
    settings: Settings, template: str, added_tokens: Container[str]
) -> BlockFormat | None:
    """Blocks hold both calls and reasoning, so either flag names the format of both."""
    flags = {
        "--tool-call-parser": settings.tool_call_parser,
        "--reasoning-parser": settings.reasoning_parser,
    }
    for name, (fits, found) in _BLOCK_FORMATS.items():
        missing = [token for token in found.tokens.values() if token not in added_tokens]
        if name not in flags.values() and (missing or not fits(template)):
            continue
        for flag, asked in flags.items():
            if asked == name and missing:
                raise StartupError(
                    f"{flag} {name} needs the token {missing[0]}, which this model lacks; "
                    "leave the flag out"
                )
            if asked not in (name, "auto", "none"):
                raise StartupError(
                    f"{flag} {asked} cannot read the blocks of the {name} format; "
                    "leave the flag out"
                )
        return found
    return None


def find_tool_format(
    asked: ToolCallFormat,
    template: str,
    added_tokens: Container[str],
    blocks: BlockFormat | None = None,
) -> ToolFormat | None:
    """Returns None if Eyrie cannot read the calls that the prompt would ask for."""
    if blocks:
        return blocks.calls if _knows_tools(template) else None
    if not _knows_tools(template):
        return HERMES  # Eyrie then describes the tools in this format, whatever was asked
    if asked == "auto":
        return next((found for fits, found in _CALL_FORMATS if fits(template)), None)
    has_args = "[ARGS]" in (template if "[TOOL_CALLS]" in template else added_tokens)
    mistral = MISTRAL_ARGS if has_args else MISTRAL_LIST
    return {
        "hermes": HERMES,
        "llama3_json": LLAMA,
        "pythonic": PYTHONIC,
        "mistral": mistral,
        "qwen3_xml": QWEN_XML,
        "gemma4": GEMMA4,
    }[asked]


def find_reasoning_tags(asked: ReasoningFormat, words: Container[str]) -> ReasoningTags | None:
    """`words` is a template, or the added tokens of a vocabulary."""
    found = (t for t in _REASONING_TAGS.values() if t.start in words or t.end in words)
    return _REASONING_TAGS.get(asked) or next(found, None)


def _knows_tools(template: str) -> bool:
    try:
        return "tools" in ChatTemplate(template, {}, takes_parts=False).variables
    except jinja2.TemplateSyntaxError:
        return False
