"""Tools, calls and results as plain text in the Hermes format, for a template that knows none."""

import json
from collections.abc import Sequence
from dataclasses import replace

from eyrie.deploy.api.protocol.messages import JsonObject
from eyrie.deploy.chat.template_message import TemplateMessage, merged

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
    turns: list[TemplateMessage], tools: Sequence[JsonObject]
) -> list[TemplateMessage]:
    text = _INSTRUCTIONS.format(tools="\n".join(map(_as_json, tools)))
    description = TemplateMessage("system", (text,))
    if turns[0].role == "system":
        return [merged([turns[0], description]), *turns[1:]]
    return [description, *turns]


def write_out_calls(turn: TemplateMessage) -> TemplateMessage:
    if turn.role == "tool":
        parts = ("<tool_response>\n", *turn.parts, "\n</tool_response>")
        return merged([TemplateMessage("user", parts)])
    blocks = [f"<tool_call>\n{_as_json(call.function)}\n</tool_call>" for call in turn.calls]
    return merged(
        [replace(turn, calls=()), *(TemplateMessage(turn.role, (b,)) for b in blocks)], "\n"
    )


def _as_json(value: JsonObject) -> str:
    return json.dumps(value, ensure_ascii=False)
