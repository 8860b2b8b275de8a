"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {...}}], or lately [TOOL_CALLS]f[ARGS]{...}."""

import secrets
import string

from eyrie.deploy.parsers.phrases import CharacterRun, OptionalWords
from eyrie.deploy.parsers.tool_formats.base import ToolFormat

_ID_LENGTH = 9


class _Mistral(ToolFormat):
    def make_id(self) -> str:
        """Mistral's templates refuse ids of any other form.

        The model's own id comes too late to stream.
        """
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(_ID_LENGTH))


MISTRAL_LIST = _Mistral(
    openers=("[TOOL_CALLS]",),
    opening=("[",),
    before_name=("{", '"name"', ":"),
    after_name=(",", '"arguments"', ":"),
    after_arguments=(
        OptionalWords(",", ('"id"', ":", CharacterRun("A-Za-z0-9", _ID_LENGTH, quote='"'))),
        "}",
    ),
    separator=(",",),
    closing=("]",),
)
MISTRAL_ARGS = _Mistral(
    openers=("[TOOL_CALLS]",),
    after_name=(OptionalWords("[CALL_ID]", (CharacterRun("A-Za-z0-9", _ID_LENGTH),)), "[ARGS]"),
    separator=("[TOOL_CALLS]",),
    has_gaps=False,
    quotes_names=False,
)


def is_mistral_list(template: str) -> bool:
    return "[TOOL_CALLS]" in template and "[ARGS]" not in template


def is_mistral_args(template: str) -> bool:
    return "[TOOL_CALLS]" in template and "[ARGS]" in template
