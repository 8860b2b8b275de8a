"""A program that validates JSON for `validator.py`.

A validator cannot be interrupted, and a schema can make it backtrack, recurse or multiply without
end. Here the kernel ends it.
"""

import json
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError

from eyrie.deploy.child_process.child import serve

_MAX_QUOTED = 200


def find_fault(schema: dict[str, Any], text: str | None) -> str | None:
    """What is wrong with the text or, if there is no text, with the schema itself."""
    try:
        validator = Draft202012Validator(schema, validate_formats=True, offline=True)
    except ValueError as error:
        return _shorten(str(error).partition("\n")[0])
    if text is None:
        return None
    try:
        validator.validate(json.loads(text))
    except ValidationError as error:
        cause = _find_cause(error)
        place = _shorten("".join(f"/{step}" for step in cause.instance_path)) or "the top"
        return f"breaks the keyword {_keyword_of(cause)!r} at {place}: {_shorten(cause.message)}"
    except json.JSONDecodeError:
        return "was stopped before it was whole"
    except (ValueError, RecursionError) as error:
        return f"could not be checked: {_shorten(str(error))}"
    return None


def _find_cause(error: ValidationError) -> ValidationError:
    """For a union, the error of the one alternative that was plainly meant, if there is one."""
    branches: list[list[ValidationError]] = getattr(error.kind, "context", [])
    meant = [faults for faults in branches if not any(_rules_out(f, error) for f in faults)]
    return _find_cause(meant[0][0]) if len(meant) == 1 and meant[0] else error


def _rules_out(fault: ValidationError, union: ValidationError) -> bool:
    depth = len(fault.instance_path) - len(union.instance_path)
    keywords = {0: ("type", "const", "enum", "not"), 1: ("const", "enum")}
    return _keyword_of(fault) in keywords.get(depth, ())


def _keyword_of(error: ValidationError) -> str:
    name = error.kind.name
    is_exact = name not in ("backtrackLimitExceeded", "regexEngineFailure", "contains")
    return name if is_exact else str(error.schema_path[-1])


def _shorten(text: str) -> str:
    half = _MAX_QUOTED // 2
    return text if len(text) <= _MAX_QUOTED else f"{text[:half]} ... {text[-half:]}"


if __name__ == "__main__":
    serve(lambda request: json.dumps(find_fault(*json.loads(request))).encode())
