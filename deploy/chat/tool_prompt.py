"""Tools, calls and results as plain text in the Hermes format, for a template that knows none."""

import json
from collections.abc import Sequence
from dataclasses import replace

from eyrie.deploy.chat.template_message import TemplateMessage, merged
from eyrie.deploy.json_values import JsonObject

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>
Write one such block for each call. Each result comes back in a <tool_response> block."""


def describe_tools(
    messages: list[TemplateMessage], tools: Sequence[JsonObject]
) -> list[TemplateMessage]:
    text = _INSTRUCTIONS.format(tools="\n".join(map(_as_json, tools)))
    description = TemplateMessage("system", (text,))
    if messages[0].role == "system":
        return [merged([messages[0], description]), *messages[1:]]
    return [description, *messages]


def write_out_calls(message: TemplateMessage) -> TemplateMessage:
    if message.role == "tool":
        parts = ("<tool_response>\n", *message.parts, "\n</tool_response>")
        return merged([TemplateMessage("user", parts)])
    blocks = [f"<tool_call>\n{_as_json(call.function)}\n</tool_call>" for call in message.calls]
    return merged(
        [replace(message, calls=()), *(TemplateMessage(message.role, (b,)) for b in blocks)], "\n"
    )


def _as_json(value: JsonObject) -> str:
    return json.dumps(value, ensure_ascii=False)
