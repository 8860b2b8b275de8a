"""A position in text that is still arriving.

A parser is a generator that is written as if it had the whole text, and yields where it must wait
for more. So its result does not depend on how the text was split, and it never starts again.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
Write: TypeAlias = Callable[[str], object]

WHITESPACE = " \t\r\n"

_WHITESPACE = re.compile(f"[{WHITESPACE}]*")
_ANYTHING = re.compile(".*", re.DOTALL)
_BETWEEN_PUNCTUATION = re.compile(r'[^"{}\[\],)]*')
_WITHIN_STRING = re.compile(r'[^"\\]*')


def discard(text: str) -> None:
    """A `Write` for text that is only syntax."""


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self._is_complete = "", 0, False
        self._held: list[str] = []

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._is_complete = self._text[self._at :] + text, 0, is_last

    def release(self) -> str:
        """Returns the text taken since the last release, which may have only looked like syntax."""
        held, self._held = self._held, []
        return "".join(held)

    def put_back(self) -> None:
        """Rewind to the last release."""
        self._text, self._at = self.release() + self._text[self._at :], 0

    def take_arrived(self) -> Parsing[str]:
        """Take whatever text has arrived. Returns "" at the end."""
        yield from self.peek()
        self._held.append(self._advance(len(self._text)))
        return self._held[-1]

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *words: str) -> Parsing[str | None]:
        """Take the longest of `words` that comes next, if any does."""
        while not self._is_complete and any(map(self._may_become, words)):
            yield
        present = (word for word in words if self._text.startswith(word, self._at))
        if found := max(present, key=len, default=None):
            self._held.append(self._advance(len(found)))
        return found

    def take_run(self, run: re.Pattern[str]) -> Parsing[None]:
        return self.copy_run(run, self._held.append)

    def take_whitespace(self) -> Parsing[None]:
        return self.take_run(_WHITESPACE)

    def copy_run(self, run: re.Pattern[str], write: Write) -> Parsing[None]:
        """`run` must match any number of characters of one class."""
        while (yield from self.peek()):
            match = run.match(self._text, self._at)
            if not match or not match[0]:
                return
            write(self._advance(len(match[0])))

    def copy_rest(self, write: Write) -> Parsing[None]:
        return self.copy_run(_ANYTHING, write)

    def copy_until(self, markers: Collection[str], write: Write) -> Parsing[bool]:
        """Copy the text before the first marker, and take it. Returns whether there was one."""
        initials = re.escape("".join(marker[0] for marker in markers))
        harmless = re.compile(f"[^{initials}]*") if markers else _ANYTHING
        while (yield from self.peek()):
            yield from self.copy_run(harmless, write)
            if (yield from self.take(*markers)):
                return True
            write(self._advance(1))
        return False

    def copy_delimited(self, delimiter: str, write: Write) -> Parsing[bool]:
        """As `copy_until`, but the start of a delimiter that was cut off is not copied."""
        harmless = re.compile(f"[^{re.escape(delimiter[0])}]*")
        while True:
            yield from self.copy_run(harmless, write)
            if (yield from self.take(delimiter)):
                return True
            if self._may_become(delimiter):
                return False
            write(self._advance(1))

    def copy_json(self, write: Write) -> Parsing[None]:
        """Copy one JSON value. This only looks for its end, since the grammar keeps it valid."""
        depth = 0
        while True:
            yield from self.copy_run(_BETWEEN_PUNCTUATION, write)
            mark = yield from self.peek()
            if not mark or (depth == 0 and mark in ",)]}"):
                return
            write(self._advance(1))
            if mark == '"':
                yield from self._copy_string(write)
            depth += (mark in "{[") - (mark in "]}")
            if depth == 0:
                return

    def _copy_string(self, write: Write) -> Parsing[None]:
        while True:
            yield from self.copy_run(_WITHIN_STRING, write)
            write(mark := self._advance(1))
            if mark != "\\":
                return
            yield from self.peek()
            write(self._advance(1))

    def _may_become(self, word: str) -> bool:
        return len(self._text) - self._at < len(word) and word.startswith(self._text[self._at :])

    def _advance(self, count: int) -> str:
        passed = self._text[self._at : self._at + count]
        self._at += len(passed)
        return passed
