"""Errors that users read. Each message names the cause and the way out."""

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
    """One request cannot be served as it stands. No other request is affected.

    `param` is the field at fault, and `code` is OpenAI's code for the error, if it has one.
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


class SettingsError(StartupError):
    """Its message has a line for each fault."""

    @property
    def faults(self) -> list[str]:
        return str(self).splitlines()


class UnusableGpuError(StartupError):
    """Ray knows of a GPU that Eyrie cannot compute on."""


class WorkerLostError(EyrieError):
    """A worker has died or stalled, and the KV that it held is gone."""

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message, status)


def describe_invalid(error: ValidationError) -> str:
    """One line about the first error. It leaves out the value, which may be huge or secret."""
    fault = error.errors(include_url=False, include_input=False)[0]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        message = "not a known name"
    return f"{place}: {message}" if (place := locate_invalid(error)) else message


def locate_invalid(error: ValidationError) -> str | None:
    """The path of the invalid field, without our `<tags>` for the sides of a union."""
    steps = map(str, error.errors(include_url=False, include_input=False)[0]["loc"])
    return ".".join(step[:64] for step in steps if step[:1] + step[-1:] != "<>") or None


def suggest(name: str, known: Iterable[str]) -> str:
    """A "did you mean" ending for an error about `name`, or "" if no known name is close."""
    # The name may come from a request, and comparing takes time in proportion to its length.
    nearest = get_close_matches(name[:64].lower(), list(known), n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
