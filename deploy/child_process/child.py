"""The main loop of a child process. Its program must import little, so that it starts quickly."""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from eyrie.deploy.child_process.messages import PipeMessage, read_message, write_message


def serve(answer: Callable[[bytes], bytes]) -> None:
    """Answer requests until the parent closes the pipe or ends. The kernel enforces the limits."""
    _limit_memory(int(sys.argv[1]))
    replies = _take_stdout()
    while request := read_message(sys.stdin.buffer):
        start_s = time.process_time()
        # Its signal ends the process. A time of 0 would turn the timer off.
        signal.setitimer(signal.ITIMER_PROF, max(request.cpu_seconds, 1e-3))
        body = answer(request.body)
        signal.setitimer(signal.ITIMER_PROF, 0)
        write_message(replies, PipeMessage(body, time.process_time() - start_s))


def _limit_memory(max_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    with suppress(OSError):  # if the machine runs out of memory, Linux ends this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _take_stdout() -> IO[bytes]:
    """What a native library prints reaches neither the replies nor the log. Tracebacks are kept."""
    replies, sys.stderr = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(2), "w")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    return replies
