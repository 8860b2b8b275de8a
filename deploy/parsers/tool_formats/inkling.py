"""Inkling: typed blocks, of which a call is f<|content_invoke_tool_json|>{"name":"f","args":{}}."""

from eyrie.deploy.parsers.controls import Control
from eyrie.deploy.parsers.tool_formats.base import ToolFormat
from eyrie.deploy.parsers.tool_formats.block_format import BlockFormat

INKLING = BlockFormat(
    tokens={
        Control.START: "<|message_model|>",
        Control.THINKING: "<|content_thinking|>",
        Control.TEXT: "<|content_text|>",
        Control.CALL: "<|content_invoke_tool_json|>",
        Control.END: "<|end_message|>",
    },
    other_texts=("<|content_invoke_tool_text|>", "<|content_tool_error|>"),
    calls=ToolFormat(
        before_name=("{", '"name"', ":"),
        after_name=(",", '"args"', ":"),
        after_arguments=("}",),
    ),
)


def is_inkling(template: str) -> bool:
    return INKLING.tokens[Control.START] in template and INKLING.tokens[Control.END] in template
