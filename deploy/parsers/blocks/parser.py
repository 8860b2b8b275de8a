"""Parses a completion in blocks. A payload is kept exactly, since the template writes it back."""

import re

from eyrie.deploy.parsers.controls import UNTIL_CONTROL, Control
from eyrie.deploy.parsers.cursor import Parsing, discard
from eyrie.deploy.parsers.output_parser import EventParser
from eyrie.deploy.parsers.output_spec import OutputSpec, ReasoningSpec

_NAME = re.compile(r"[A-Za-z0-9_.-]*")
_KINDS = Control.THINKING, Control.TEXT, Control.CALL


class BlockParser(EventParser):
    """Without a grammar, controls may come in any order. Each decides what follows it."""

    def _read(self, spec: OutputSpec) -> Parsing[None]:
        cursor = self._cursor
        control: str | None = Control.START
        while control:
            match control:
                case Control.THINKING if spec.reasoning:
                    yield from self._read_thinking(spec.reasoning)
                case Control.CALL if spec.calls:
                    yield from self._read_call(spec.calls)
                case Control.START | Control.END:
                    if not spec.calls:  # else the grammar allows only a tool's name here
                        yield from self._read_header()
                case _:
                    yield from cursor.copy_run(UNTIL_CONTROL, self._add_content)
            yield from cursor.copy_run(UNTIL_CONTROL, discard)
            control = yield from cursor.take(*Control)
            cursor.release()

    def _read_header(self) -> Parsing[None]:
        """Anything but a name before a kind is text that the model left outside a block."""
        cursor = self._cursor
        yield from cursor.take_run(_NAME)
        if (yield from cursor.peek()) not in _KINDS:
            self._add_content(cursor.release())
            yield from cursor.copy_run(UNTIL_CONTROL, self._add_content)

    def _read_thinking(self, reasoning: ReasoningSpec) -> Parsing[None]:
        if reasoning.is_separate:
            yield from self._cursor.copy_run(UNTIL_CONTROL, self._add_reasoning)
            return
        self._add_content(reasoning.tags.start)
        yield from self._cursor.copy_run(UNTIL_CONTROL, self._add_content)
        self._add_content(reasoning.tags.end)


class BlockSplitter:
    """Keeps stop strings from thinking, and from the name before a call."""

    def __init__(self, spec: OutputSpec) -> None:
        self._exempt = {Control.THINKING, *((Control.START, Control.END) if spec.calls else ())}
        self._control: str = Control.START

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        if text.endswith(tuple(Control)):
            self._control = text[-1]
            return text, ""
        return (text, "") if self._control in self._exempt else ("", text)
