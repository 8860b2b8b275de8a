"""Leaves a conversation's last message open, for the model to continue."""

import secrets
from dataclasses import replace

from eyrie.cluster.errors import RequestError
from eyrie.deploy.chat.conversation import Message

# Digits come through a template's filters unchanged, and nobody can type these.
_END = str(10**23 + secrets.randbelow(10**23))


def mark_end(messages: list[Message]) -> list[Message]:
    *earlier, last = messages
    *parts, text = last.parts or [""]
    if last.role != "assistant" or last.tool_calls or not isinstance(text, str):
        raise _refusal("it must be the assistant's, end with text, and have no tool calls")
    return [*earlier, replace(last, parts=[*parts, text + _END])]


def cut_at_end(prompt: str) -> str:
    """`prompt` is what the template wrote for the result of `mark_end`."""
    before, end, _ = prompt.rpartition(_END)
    if not end:
        raise _refusal("the model's chat template leaves its text out")
    return before.replace(_END, "")


def _refusal(reason: str) -> RequestError:
    return RequestError(
        f"the last message cannot be continued (continue_final_message, or prefill), as {reason}",
        param="messages",
    )
