"""Bounds on JSON schemas. llguidance cannot be interrupted, so they are checked before it runs."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from eyrie.cluster.errors import RequestError

# These bound all the schemas in one field of a request, as they were sent.
MAX_DEPTH = 64
MAX_VALUES = 20_000
MAX_CHARACTERS = 500_000
MAX_COMPILING_S = 2


class SchemaError(Exception):
    """The schema cannot be compiled."""


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, amount: float) -> None:
        if amount > self.most:
            raise SchemaError(f"it has more than {self.most:,} {self.unit}")


# Past these, a schema is refused. Annotations do not count.
CONSTRAINTS = Limit(MAX_VALUES, "values once its references are followed")
SUBSCHEMAS = Limit(100_000, "subschemas once allOf and anyOf are multiplied out")
PROPERTIES = Limit(5000, "properties")
TEXT = Limit(120_000, "characters in property names, enum and const")
MEMBERS = Limit(1000, "properties, items or alternatives in one place")
# llguidance follows rules by recursion, and a stack that overflows ends the process.
NESTING = Limit(500, "different objects and arrays that hold other ones")
# llguidance expands forced text at once, at a kilobyte of memory for each character.
FIXED_TEXT = Limit(10_000, "characters in one name or const")

# Past these, a keyword is left out of the grammar.
PATTERN_TEXT = Limit(10_000, "characters in patterns")
WIDE_CLASSES = Limit(32, "Unicode or case-insensitive classes in patterns")
MAX_PATTERN_PROPERTIES = 32
MAX_COMBINATIONS = 64  # of unions that apply to the same value
MAX_COUNT = 10_000  # of items or properties


def check_size(schemas: Sequence[object], param: str) -> None:
    """Call it before any code recurses into the schemas."""
    level, num_values, num_characters = list(schemas), 0, 0
    for _ in range(MAX_DEPTH + 1):
        objects = [value for value in level if isinstance(value, dict)]
        arrays = [value for value in level if isinstance(value, list | tuple)]
        num_values += sum(map(len, objects)) + sum(map(len, arrays))
        if num_values > MAX_VALUES:
            raise _over(f"more than {MAX_VALUES:,} values in JSON schemas", param)
        num_characters += sum(len(text) for text in chain(level, *objects) if isinstance(text, str))
        if num_characters > MAX_CHARACTERS:
            raise _over(f"more than {MAX_CHARACTERS:,} characters in JSON schemas", param)
        level = list(chain(*map(dict.values, objects), *arrays))
    if level:
        raise _over(f"a JSON schema nested more than {MAX_DEPTH} levels deep", param)


def _over(what: str, param: str) -> RequestError:
    return RequestError(f"{param} has {what}; send less", param=param)


class CompileDeadline:
    """Bounds the thread's CPU time for all of one field's schemas together."""

    def __init__(self, param: str) -> None:
        self._param, self._end_s = param, time.thread_time() + MAX_COMPILING_S

    def add_spent(self, seconds: float) -> None:
        """Counts work that another process did."""
        self._end_s -= seconds
        self.check()

    def check(self) -> None:
        if time.thread_time() > self._end_s:
            what = f"JSON schemas that take more than {MAX_COMPILING_S} s to compile"
            raise _over(what, self._param)


class SchemaBudget:
    """How much of each limit one schema has used."""

    def __init__(self, deadline: CompileDeadline) -> None:
        self.deadline = deadline
        self._spent: Counter[Limit] = Counter()

    def spend(self, limit: Limit, amount: int = 1) -> None:
        self.deadline.check()
        self._spent[limit] += amount
        limit.check(self._spent[limit])

    def try_to_spend(self, limit: Limit, amount: int) -> bool:
        if has_room := self._spent[limit] + amount <= limit.most:
            self.spend(limit, amount)
        return has_room

    def spend_on_text(self, text: str) -> None:
        FIXED_TEXT.check(len(text))
        self.spend(TEXT, len(text))
