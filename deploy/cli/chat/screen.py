"""Prints the chat. Only the replies go to stdout, so that a pipe gets nothing else."""

import os
import sys
from typing import TextIO

# A terminal obeys these, so a model or a server could use them to rewrite the screen.
_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")}
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_HARMLESS = dict.fromkeys(_CONTROLS, "\ufffd") | dict.fromkeys([ord("\r"), *_REORDERING], "")
_DIM, _RED = 2, 31
_MAX_ERROR_LENGTH = 1000


class Screen:
    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._has_styles = sys.stderr.isatty() and not is_plain
        self._flowing: TextIO | None = None  # the stream that is in the middle of a passage
        self._is_mid_line = False

    def answer(self, text: str) -> None:
        self._flow(sys.stdout, text)

    def reasoning(self, text: str) -> None:
        self._flow(sys.stderr, text, _DIM)

    def note(self, text: str) -> None:
        """Print a remark, but only to a terminal."""
        self.end_passage()
        if self._is_terminal:
            self._write(sys.stderr, f"{text}\n", _DIM)

    def error(self, text: str) -> None:
        self.end_passage()
        line = " ".join(text[:_MAX_ERROR_LENGTH].split())
        self._write(sys.stderr, f"eyrie: error: {line}\n", _RED)

    def end_passage(self) -> None:
        if self._flowing and self._is_mid_line:
            self._write(self._flowing, "\n")
        self._flowing = None

    def _flow(self, stream: TextIO, text: str, style: int | None = None) -> None:
        if stream is not self._flowing and (text := text.lstrip()):
            self.end_passage()
            self._flowing = stream
        if text:
            self._write(stream, text, style)

    def _write(self, stream: TextIO, text: str, style: int | None = None) -> None:
        self._is_mid_line = not text.endswith("\n")
        text = text.translate(_HARMLESS).encode(stream.encoding, "replace").decode(stream.encoding)
        stream.write(f"\x1b[{style}m{text}\x1b[0m" if style and self._has_styles else text)
        stream.flush()
