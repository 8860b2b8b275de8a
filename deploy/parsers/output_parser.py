"""Sorts an answer's text into reasoning, content and tool calls, as it comes."""

from dataclasses import dataclass, field
from typing import Protocol

from eyrie.deploy.engine.replies import ToolCall
from eyrie.deploy.parsers.cursor import WHITESPACE, Cursor, Parsing, Write
from eyrie.deploy.parsers.output_spec import OutputSpec, ReasoningSpec, ToolCallSpec
from eyrie.deploy.parsers.phrases import Phrase, read_phrase
from eyrie.deploy.structured.byte_matcher import ByteMatcher


@dataclass(frozen=True)
class ParsedText:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class ContentAndCallMatchers:
    """The grammars of JSON content and of calls, where no marker tells them apart."""

    content: ByteMatcher
    calls: ByteMatcher


class OutputParser(Protocol):
    def feed(self, text: str, is_last: bool) -> ParsedText:
        """What is now certain. Joined, the parts are the same wherever the text was split."""


class PlainTextParser:
    def feed(self, text: str, is_last: bool) -> ParsedText:
        return ParsedText(text)


class ReasoningAndCallParser:
    def __init__(self, spec: OutputSpec, matchers: ContentAndCallMatchers | None) -> None:
        self._cursor, self._matchers = Cursor(), matchers
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._pieces: list[tuple[ToolCall, list[str]]] = []  # each with its text of arguments
        self._num_calls = 0
        self._parsing = self._read(spec)

    def feed(self, text: str, is_last: bool) -> ParsedText:
        self._cursor.add(text, is_last)
        next(self._parsing, None)
        calls = [ToolCall(c.index, c.id, c.name, "".join(texts)) for c, texts in self._pieces]
        parts = ParsedText("".join(self._content), "".join(self._reasoning), calls)
        for output in self._content, self._reasoning, self._pieces:
            output.clear()
        return parts

    def _read(self, spec: OutputSpec) -> Parsing[None]:
        if spec.reasoning:
            yield from self._read_reasoning(spec.reasoning)
        if spec.calls:
            yield from self._read_text_and_calls(spec.calls, spec.allows_free_text)
        else:
            self._content.append(self._cursor.release())
            yield from self._cursor.copy_rest(self._content.append)

    def _read_reasoning(self, reasoning: ReasoningSpec) -> Parsing[None]:
        cursor, tags = self._cursor, reasoning.tags
        if not (yield from _open_reasoning(reasoning, cursor)):
            return
        if not reasoning.is_separate:
            self._content.append(cursor.release())
            yield from cursor.copy_until([tags.end], self._content.append)
            self._content.append(cursor.release())
            return
        yield from cursor.take_whitespace()
        yield from cursor.copy_until([tags.end], _Trimmed(self._reasoning.append).write)
        yield from cursor.take_whitespace()
        cursor.release()

    def _read_text_and_calls(self, calls: ToolCallSpec, allows_free_text: bool) -> Parsing[None]:
        cursor, form = self._cursor, calls.format
        yield from cursor.take_whitespace()
        is_opened = bool((yield from cursor.take(*form.openers)))
        if is_opened or (not form.needs_opener and (yield from self._may_be_calls())):
            yield from self._read_calls(calls)
        if not (is_opened or self._num_calls or calls.is_required):
            content = _Trimmed(self._content.append)
            content.write(cursor.release())  # which only looked like a call
            # Within JSON content, an opener can only be part of a string.
            openers = form.openers if allows_free_text else ()
            if (yield from cursor.copy_until(openers, content.write)):
                yield from self._read_calls(calls)
            else:
                content.keep_whitespace()
        # The grammar allows only syntax here: the calls' closing, or the stump of one more.
        yield from cursor.copy_rest(lambda _: None)

    def _may_be_calls(self) -> Parsing[bool]:
        """JSON that only the content's grammar has bound must not be read as a call."""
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

    def _read_call(self, calls: ToolCallSpec, lead: Phrase) -> Parsing[bool]:
        cursor, form = self._cursor, calls.format
        if not (yield from read_phrase(lead + form.before_name, cursor)):
            return False
        yield from cursor.take_whitespace()
        spelt = yield from cursor.take(*calls.names)
        if spelt is None or not (yield from read_phrase(form.after_name, cursor)):
            return False
        self._pieces.append((ToolCall(self._num_calls, form.make_id(), calls.names[spelt]), []))
        self._num_calls += 1
        yield from cursor.take_whitespace()
        yield from form.read_arguments(cursor, self._add_arguments)
        yield from read_phrase(form.after_arguments, cursor)
        cursor.release()
        return True

    def _add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append((ToolCall(self._num_calls - 1), []))
        self._pieces[-1][1].append(text)


class ReasoningSplitter:
    """Finds where the answer begins, and drops nothing. Stop strings apply only from there."""

    def __init__(self, reasoning: ReasoningSpec) -> None:
        self._cursor = Cursor()
        self._before: list[str] = []
        self._answer: list[str] = []
        self._parsing = self._read(reasoning)

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is now certain to be reasoning, with its tags and blanks, and to be the answer."""
        self._cursor.add(text, is_last)
        next(self._parsing, None)
        parts = "".join(self._before), "".join(self._answer)
        self._before.clear()
        self._answer.clear()
        return parts

    def _read(self, reasoning: ReasoningSpec) -> Parsing[None]:
        cursor = self._cursor
        if (yield from _open_reasoning(reasoning, cursor)):
            self._before.append(cursor.release())
            yield from cursor.copy_until([reasoning.tags.end], self._before.append)
            yield from cursor.take_whitespace()
            self._before.append(cursor.release())
        self._answer.append(cursor.release())
        yield from cursor.copy_rest(self._answer.append)


def _open_reasoning(reasoning: ReasoningSpec, cursor: Cursor) -> Parsing[bool]:
    yield from cursor.take_whitespace()
    return bool((yield from cursor.take(reasoning.tags.start))) or reasoning.has_begun


class _Trimmed:
    """Holds back the blanks at the end of a text, as they may only lead up to a marker."""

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
