"""Hermes and Qwen: <tool_call>{"name": "f", "arguments": {...}}</tool_call>, once for each call."""

import re

from eyrie.deploy.parsers.tool_formats.base import ToolFormat

HERMES = ToolFormat(
    openers=("<tool_call>",),
    before_name=("{", '"name"', ":"),
    after_name=(",", '"arguments"', ":"),
    after_arguments=("}", "</tool_call>"),
    separator=("<tool_call>",),
)


def is_hermes(template: str) -> bool:
    # Qwen3-Coder and GLM put other things than JSON between the same tags.
    is_xml = "<function=" in template or "<arg_key>" in template
    return "<tool_call>" in template and not is_xml and bool(re.search(r'arguments\\?":', template))
