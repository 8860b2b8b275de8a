"""Validates JSON against a whole schema, in a child process that may be killed. Use a thread."""

import atexit
import json
import os
from contextlib import suppress

from eyrie.deploy.child_process.parent import ChildEndedError, ChildProcess
from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.json_schema.limits import CompileDeadline, SchemaError

MAX_CHECKING_S = 1.0  # of processor time
_MAX_IDLE = 2
_MAX_BYTES = 1 << 30
_PROGRAM = "eyrie.deploy.structured.validator_process"

_idle: list[ChildProcess] = []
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
    request, process = json.dumps([schema, text]).encode(), _take_process()
    try:
        reply = process.call(request, MAX_CHECKING_S)
    except ChildEndedError:
        process.close()
        lead = "it " if text is None else ""
        return f"{lead}could not be checked within {MAX_CHECKING_S:g} s and 1 GiB", MAX_CHECKING_S
    if len(_idle) < _MAX_IDLE:
        _idle.append(process)
    else:
        process.close()
    return json.loads(reply.body), reply.cpu_seconds


def _take_process() -> ChildProcess:
    with suppress(IndexError):
        while not (process := _idle.pop()).is_alive:
            process.close()
        return process
    return ChildProcess(_PROGRAM, _MAX_BYTES)


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
