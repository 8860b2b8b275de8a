"""A program that compiles a grammar, and returns it in Lark with its fault, if it has one.

llguidance's own limits miss some grammars: a few hundred characters can take it hours, or overflow
its stack. So a caller's grammar is first tried here, where that ends only this process.
GBNF is converted here too, since that is Python and would hold the server's GIL.
"""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from eyrie.deploy.child_process.child import serve

_STACK_BYTES = 1 << 20  # less than the server's threads have
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def _try(grammar: str, limits: dict[str, Any]) -> tuple[str, str]:
    try:
        lark = gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar
    except Exception as error:  # the converter fails with errors of many kinds
        return "", str(error) or type(error).__name__
    return lark, _find_fault(lark, limits)


def _find_fault(lark: str, limits: dict[str, Any]) -> str:
    own = LLParserLimits(**limits, verbose_errors=False)
    grammar = LLMatcher.grammar_from_lark(lark)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=own)
    matcher.compute_bitmask()
    # The special tokens that it goes on to list are not the model's.
    fault = matcher.get_error().partition("; following special tokens")[0]
    return "no text matches it" if fault.startswith("NoExtension") else fault


def _answer(request: bytes) -> bytes:
    threading.stack_size(_STACK_BYTES)
    return json.dumps(ThreadPoolExecutor(1).submit(_try, *json.loads(request)).result()).encode()


if __name__ == "__main__":
    serve(_answer)
