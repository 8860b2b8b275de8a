"""Failures that are the caller's to read: each message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

RETRY_AFTER_S = 1


class EyrieError(Exception):
    """`status` is the HTTP status that the failure is reported with."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class RequestError(EyrieError):
    """One request cannot be served as it stands. No other is affected.

    `param` is the field at fault, and `code` is OpenAI's name for the fault, if it has one.
    """

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, status)
        self.param, self.code = param, code


class BusyError(EyrieError):
    """The queue is full."""

    def __init__(self, message: str, status: int = 429) -> None:
        super().__init__(message, status)


class StartupError(EyrieError):
    """The settings cannot be served."""


class UnusableGpuError(StartupError):
    """Ray knows of a GPU that Eyrie cannot compute on."""


class WorkerLostError(EyrieError):
    """A worker ended, and took its share of every request's state with it."""

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message, status)


def describe_invalid(error: ValidationError) -> str:
    """One line about the first fault. It leaves out the value, which may be huge or secret."""
    fault = error.errors(include_url=False, include_input=False)[0]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        message = "not a known name"
    return f"{place}: {message}" if (place := locate_invalid(error)) else message


def locate_invalid(error: ValidationError) -> str | None:
    """A step in angle brackets is our own tag for one side of a union."""
    steps = map(str, error.errors(include_url=False, include_input=False)[0]["loc"])
    return ".".join(step[:64] for step in steps if step[:1] + step[-1:] != "<>") or None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a complaint about `name`: the known name that it nearly is, if there is one."""
    # The name may be a stranger's, and comparing takes time in proportion to its length.
    nearest = get_close_matches(name[:64].lower(), list(known), n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
