"""Content that is held to a regular expression, a list of choices or a grammar of the caller's."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from llguidance import regex_to_lark

from eyrie.cluster.errors import RequestError
from eyrie.deploy.child_process.parent import ChildEndedError, ChildProcess
from eyrie.deploy.structured.lark import GRAMMAR_LIMITS, Lark, either, literal

MAX_CHARACTERS = 1 << 15
MAX_COMPILING_S = 1.0  # of processor time

_TRIAL = "eyrie.deploy.structured.trial_process"
_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class TextGrammar:
    kind: Literal["regex", "choice", "grammar"]
    sources: Sequence[str]  # only a choice has several

    def write(self, lark: Lark) -> str:
        """Call it in a thread. Raises `RequestError` for what cannot be enforced."""
        if (size := sum(map(len, self.sources))) > MAX_CHARACTERS:
            raise _refusal(f"it has {size:,} characters, of {MAX_CHARACTERS:,} allowed")
        match self.kind:
            case "regex":
                terminal = f"/{regex_to_lark(self.sources[0])}/"
                _tried(f"start: {terminal}")
                return lark.rule(terminal)
            case "choice":
                return lark.rule(either(map(literal, self.sources)))
            case "grammar":
                return lark.rule(f"%lark {{\n{_tried(self.sources[0])}\n}}")


@lru_cache(256)
def _tried(grammar: str) -> str:
    """The grammar in Lark, once a child process has survived converting and compiling it."""
    limits = {
        "max_items_in_row": GRAMMAR_LIMITS.max_items_in_row,
        "initial_lexer_fuel": GRAMMAR_LIMITS.initial_lexer_fuel,
    }
    try:
        with closing(ChildProcess(_TRIAL, _MAX_BYTES)) as trial:
            reply = trial.call(json.dumps([grammar, limits]).encode(), MAX_COMPILING_S)
    except ChildEndedError:
        raise _refusal(
            f"it is nested too deeply, or needs more than {MAX_COMPILING_S:g} s or 1 GiB"
        ) from None
    lark, fault = json.loads(reply.body)
    if fault:
        raise _refusal(fault.strip().partition("\n")[0][:300])
    return str(lark)


def _refusal(reason: str) -> RequestError:
    return RequestError(f"response_format cannot be compiled: {reason}", param="response_format")
