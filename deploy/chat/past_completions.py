"""Writes past completions with the tokens that the model generated, so that the prefix cache hits.

A completion followed the generation prompt directly, and began with a new token. A template that
writes it back may trim it, put a space before it, or merge its first token with the one before.
Only the completion's text decides what is done, so every replica writes the same prompt.
"""

from dataclasses import replace

from eyrie.deploy.chat.special_tokens import SpecialTokenEscaper
from eyrie.deploy.chat.template import ChatTemplate
from eyrie.deploy.chat.template_message import TemplateMessage

# A grammar allows no space before these, so the model wrote none.
_CONSTRAINED_OPENINGS = "{", "[", "<tool_call>"


class PastCompletions:
    def __init__(self, template: ChatTemplate, escaper: SpecialTokenEscaper) -> None:
        self._mark, self._boundary = escaper.mark, escaper.boundary
        self._padding = _find_padding(template)

    def protect(self, message: TemplateMessage) -> TemplateMessage:
        """Mark the ends of an assistant's message where a template could change them.

        A message that begins with a word may have been trimmed by the client, so it keeps the
        padding.
        """
        if message.role != "assistant" or not any(part and part.strip() for part in message.parts):
            return message
        parts = list(message.parts)
        if (first := parts[0]) and (first[0].isspace() or first.startswith(_CONSTRAINED_OPENINGS)):
            parts[0] = self._boundary + first
        if (last := parts[-1]) and last[-1].isspace():
            parts[-1] = last + self._mark
        return replace(message, parts=tuple(parts))

    def unpad(self, text: str) -> str:
        """`text` is what the template wrote for the protected messages."""
        return text.replace(self._padding + self._boundary, self._boundary)


def _find_padding(template: ChatTemplate) -> str:
    """The whitespace that precedes a past completion, but is not in the generation prompt."""
    user_message = TemplateMessage("user", ("Hi",))
    prompt = template.try_render([user_message]) or ""
    history = (
        template.try_render([user_message, TemplateMessage("assistant", ("Probe",)), user_message])
        or ""
    )
    padding = history.partition("Probe")[0].removeprefix(prompt)
    return padding if padding.isspace() else ""
