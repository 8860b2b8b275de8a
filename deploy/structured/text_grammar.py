"""Content that is held to a regular expression, a list of choices or a grammar of the caller's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from eyrie.cluster.errors import RequestError
from eyrie.deploy.structured.lark import Lark, either, literal
from eyrie.models.errors import first_line

# llguidance compiles by recursion, so this also keeps it within a thread's stack.
MAX_CHARACTERS = 1 << 15

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


@dataclass(frozen=True)
class TextGrammar:
    kind: Literal["regex", "choice", "grammar"]
    sources: Sequence[str]  # only a choice has several

    def write(self, lark: Lark) -> str:
        if (size := sum(map(len, self.sources))) > MAX_CHARACTERS:
            raise _refusal(f"it has {size:,} characters, of {MAX_CHARACTERS:,} allowed")
        match self.kind:
            case "regex":
                return lark.rule(f"/{regex_to_lark(self.sources[0])}/")
            case "choice":
                return lark.rule(either(map(literal, self.sources)))
            case "grammar":
                return lark.rule(f"%lark {{\n{_as_lark(self.sources[0])}\n}}")


def _as_lark(grammar: str) -> str:
    try:
        return gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar
    except Exception as error:  # the converter fails with errors of many kinds
        raise _refusal(first_line(error)[:300]) from None


def _refusal(reason: str) -> RequestError:
    return RequestError(f"response_format cannot be compiled: {reason}", param="response_format")
