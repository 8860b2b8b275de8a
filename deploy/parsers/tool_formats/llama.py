"""Llama 3 and 4: {"name": "f", "parameters": {...}}, with or without a token before it."""

import re

from eyrie.deploy.parsers.phrases import OptionalWords
from eyrie.deploy.parsers.tool_formats.base import ToolFormat

LLAMA = ToolFormat(
    openers=("<|python_tag|>", "<|python_start|>"),
    needs_opener=False,
    # Llama 4's template closes its pair of tokens before the calls, and the model may do so after.
    opening=(OptionalWords("<|python_end|>"),),
    before_name=("{", OptionalWords('"type"', (":", '"function"', ",")), '"name"', ":"),
    after_name=(",", '"parameters"', ":"),
    after_arguments=("}",),
    separator=(OptionalWords(";"),),
    closing=(OptionalWords("<|python_end|>"),),
)


def is_llama(template: str) -> bool:
    has_headers = "<|start_header_id|>" in template or "<|header_start|>" in template
    return has_headers and "<function=" not in template and bool(_ASKS_FOR_JSON.search(template))


_ASKS_FOR_JSON = re.compile(r'parameters\\?":')
