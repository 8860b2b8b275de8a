"""A program that compiles a grammar, and prints its fault if it has one.

llguidance's own limits miss some grammars: a few hundred characters can take it hours, or overflow
its stack. So a caller's grammar is first tried here, where that ends only this process.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MAX_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than the server's threads have


def _find_fault(lark: str, limits: dict[str, Any]) -> str:
    own = LLParserLimits(**limits, verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=own)
    matcher.compute_bitmask()
    return matcher.get_error()


if __name__ == "__main__":
    lark, limits, max_seconds = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    signal.setitimer(signal.ITIMER_PROF, max_seconds)  # its signal ends the process
    threading.stack_size(_STACK_BYTES)
    print(json.dumps(ThreadPoolExecutor(1).submit(_find_fault, lark, limits).result()))
