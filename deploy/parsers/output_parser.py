"""Parses a completion's text into reasoning, content and tool-call events as it arrives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Protocol

from eyrie.deploy.parsers.cursor import WHITESPACE, Cursor, Parsing, Write, discard
from eyrie.deploy.parsers.events import Event, ReasoningDelta, TextDelta, ToolCall
from eyrie.deploy.parsers.output_spec import OutputSpec, ReasoningSpec, ToolCallSpec
from eyrie.deploy.parsers.phrases import Phrase, read_phrase
from eyrie.deploy.structured.byte_matcher import ByteMatcher


@dataclass(frozen=True)
class ContentAndCallMatchers:
    """Tells JSON content from a call by their grammars, where no marker does."""

    content: ByteMatcher
    calls: ByteMatcher


class OutputParser(Protocol):
    def feed(self, text: str, is_last: bool) -> list[Event]:
        """The events that are now certain. Joined, they are the same however the text was split."""


class StopSplitter(Protocol):
    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """Takes one token's text, and drops none of it.

        Returns the text that is now certain to be exempt from stop strings, and then that which is
        certain not to be.
        """


class PlainTextParser:
    def feed(self, text: str, is_last: bool) -> list[Event]:
        return [TextDelta(text)] if text else []


class EventParser(ABC):
    """Runs `_read` as far as the text allows, and gathers the events that it adds."""

    def __init__(self, spec: OutputSpec) -> None:
        self._cursor = Cursor()
        self._events: list[tuple[Event, list[str]]] = []  # each with the text that it has so far
        self._num_calls = 0
        self._parsing = self._read(spec)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._cursor.add(text, is_last)
        next(self._parsing, None)
        events, self._events = self._events, []
        return [_with_text(event, "".join(texts)) for event, texts in events]

    @abstractmethod
    def _read(self, spec: OutputSpec) -> Parsing[None]: ...

    def _append(self, empty: Event, text: str) -> None:
        """Extend the last event if it is of the same kind as `empty`, or else begin a new one."""
        if not text:
            return
        if not self._events or type(self._events[-1][0]) is not type(empty):
            self._events.append((empty, []))
        self._events[-1][1].append(text)

    def _add_content(self, text: str) -> None:
        self._append(TextDelta(""), text)

    def _add_reasoning(self, text: str) -> None:
        self._append(ReasoningDelta(""), text)

    def _add_arguments(self, text: str) -> None:
        self._append(ToolCall(self._num_calls - 1), text)

    def _read_call(self, calls: ToolCallSpec, lead: Phrase = ()) -> Parsing[bool]:
        cursor, tool_format = self._cursor, calls.format
        if not (yield from read_phrase(lead + tool_format.before_name, cursor)):
            return False
        yield from cursor.take_whitespace()
        spelt = yield from cursor.take(*calls.names)
        if spelt is None or not (yield from read_phrase(tool_format.after_name, cursor)):
            return False
        name = calls.names[spelt]
        self._events.append((ToolCall(self._num_calls, tool_format.make_id(), name), []))
        self._num_calls += 1
        yield from cursor.take_whitespace()
        yield from calls.readers[name](cursor, self._add_arguments)
        yield from read_phrase(tool_format.after_arguments, cursor)
        cursor.release()
        return True


class ReasoningAndCallParser(EventParser):
    def __init__(self, spec: OutputSpec, matchers: ContentAndCallMatchers | None) -> None:
        super().__init__(spec)
        self._matchers = matchers

    def _read(self, spec: OutputSpec) -> Parsing[None]:
        if spec.reasoning:
            yield from self._read_reasoning(spec.reasoning)
        if spec.calls:
            yield from self._read_text_and_calls(spec.calls, spec.allows_free_text)
        else:
            self._add_content(self._cursor.release())
            yield from self._cursor.copy_rest(self._add_content)

    def _read_reasoning(self, reasoning: ReasoningSpec) -> Parsing[None]:
        cursor, tags = self._cursor, reasoning.tags
        if not (yield from _open_reasoning(reasoning, cursor)):
            return
        if not reasoning.is_separate:
            self._add_content(cursor.release())
            yield from cursor.copy_until([tags.end], self._add_content)
            self._add_content(cursor.release())
            return
        yield from cursor.take_whitespace()
        yield from cursor.copy_until([tags.end], _Trimmed(self._add_reasoning).write)
        yield from cursor.take_whitespace()
        cursor.release()

    def _read_text_and_calls(self, calls: ToolCallSpec, allows_free_text: bool) -> Parsing[None]:
        cursor, tool_format = self._cursor, calls.format
        yield from cursor.take_whitespace()
        is_opened = bool((yield from cursor.take(*tool_format.openers)))
        if is_opened or (not tool_format.needs_opener and (yield from self._may_be_calls())):
            yield from self._read_calls(calls)
        if not (is_opened or self._num_calls or calls.is_required):
            content = _Trimmed(self._add_content)
            content.write(cursor.release())  # this text only looked like a call
            # Within JSON content, an opener can only be part of a string.
            openers = tool_format.openers if allows_free_text else ()
            if (yield from cursor.copy_until(openers, content.write)):
                yield from self._read_calls(calls)
            else:
                content.keep_whitespace()
        # The grammar allows only syntax here: the calls' closing, or the start of a call that was
        # cut off.
        yield from cursor.copy_rest(discard)

    def _may_be_calls(self) -> Parsing[bool]:
        """Returns False for JSON that matches the content's grammar but not that of the calls."""
        if self._matchers is None:
            return True
        cursor = self._cursor
        content, calls = self._matchers.content.copy(), self._matchers.calls.copy()
        cursor.release()
        fits_content = fits_calls = True
        while fits_content and fits_calls and (text := (yield from cursor.take_arrived())):
            fits_content, fits_calls = content.advance(text), calls.advance(text)
        cursor.put_back()
        return fits_calls or not fits_content

    def _read_calls(self, calls: ToolCallSpec) -> Parsing[None]:
        lead = calls.format.opening
        while (yield from self._read_call(calls, lead)):
            lead = calls.format.separator


class ReasoningSplitter:
    """Finds where the content begins. Stop strings apply only from there."""

    def __init__(self, reasoning: ReasoningSpec) -> None:
        self._cursor = Cursor()
        self._before: list[str] = []
        self._content: list[str] = []
        self._parsing = self._read(reasoning)

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        self._cursor.add(text, is_last)
        next(self._parsing, None)
        parts = "".join(self._before), "".join(self._content)
        self._before.clear()
        self._content.clear()
        return parts

    def _read(self, reasoning: ReasoningSpec) -> Parsing[None]:
        cursor = self._cursor
        if (yield from _open_reasoning(reasoning, cursor)):
            self._before.append(cursor.release())
            yield from cursor.copy_until([reasoning.tags.end], self._before.append)
            yield from cursor.take_whitespace()
            self._before.append(cursor.release())
        self._content.append(cursor.release())
        yield from cursor.copy_rest(self._content.append)


def _open_reasoning(reasoning: ReasoningSpec, cursor: Cursor) -> Parsing[bool]:
    yield from cursor.take_whitespace()
    start, label = reasoning.tags.start, reasoning.tags.label
    return bool((yield from cursor.take(start, start + label))) or reasoning.has_begun


class _Trimmed:
    """Holds back the whitespace at the end of a text, since a marker may follow it."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._whitespace: list[str] = []

    def write(self, text: str) -> None:
        if solid := text.rstrip(WHITESPACE):
            self.keep_whitespace()
            self._write(solid)
        self._whitespace.append(text[len(solid) :])

    def keep_whitespace(self) -> None:
        self._write("".join(self._whitespace))
        self._whitespace.clear()


def _with_text(event: Event, text: str) -> Event:
    return (
        replace(event, arguments=text) if isinstance(event, ToolCall) else replace(event, text=text)
    )
