"""Validates JSON against a whole schema, in a child process that may be killed. Use a thread."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.json_schema.limits import CompileDeadline, SchemaError

MAX_CHECKING_S = 1.0  # of processor time
_MAX_IDLE = 2
_PROGRAM = Path(__file__).with_name("validator_process.py")


class _Process:
    """The child exits when its input closes, and therefore when the server does."""

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", str(_PROGRAM)], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, request_line: bytes) -> bytes:
        """The reply is empty if the process has ended."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request_line + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle: list[_Process] = []
os.register_at_fork(after_in_child=_idle.clear)


def check_schema(schema: JsonObject, deadline: CompileDeadline) -> None:
    """Raises `SchemaError` if no JSON could be validated against the schema."""
    fault, spent_s = _call(schema, None)
    if fault:
        raise SchemaError(fault)
    deadline.add_spent(spent_s)


def find_fault(schema: JsonObject, text: str) -> str | None:
    """What is wrong with the JSON, as the end of a sentence about it, or None."""
    return _call(schema, text)[0]


def _call(schema: JsonObject, text: str | None) -> tuple[str | None, float]:
    """Each thread has a process to itself, so a slow check delays no other."""
    request_line, process = json.dumps([schema, text, MAX_CHECKING_S]).encode(), _take_process()
    reply = process.call(request_line)
    if reply and len(_idle) < _MAX_IDLE:
        _idle.append(process)
    else:
        process.close()
    if not reply:
        lead = "it " if text is None else ""
        return f"{lead}could not be checked within {MAX_CHECKING_S:g} s and 1 GiB", MAX_CHECKING_S
    fault, spent_s = json.loads(reply)
    return fault, spent_s


def _take_process() -> _Process:
    with suppress(IndexError):
        while not (process := _idle.pop()).is_alive:
            process.close()
        return process
    return _Process()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
