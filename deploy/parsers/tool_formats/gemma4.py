"""Gemma 4: <|tool_call>call:f{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>, once for each call.

The arguments differ from JSON in having bare names, and raw strings between two tokens.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write
from eyrie.deploy.parsers.tool_formats.base import ArgumentReader, ToolFormat
from eyrie.deploy.parsers.tool_formats.raw_strings import (
    check_lacks,
    read_string,
    split_literals,
    write_piece,
)
from eyrie.deploy.structured.json_schema.grammar import JsonWriter
from eyrie.deploy.structured.json_schema.shapes import ObjectShape, Shape, StringShape
from eyrie.deploy.structured.lark import Lark, either, literal

_QUOTE = '<|"|>'
_WITHOUT_QUOTE = f'(/[^<]*/ ("<" {write_piece(_QUOTE)})*)'
_NONE = "None"  # how the first published templates write null
# An unlisted name's terminal has JSON's escapes, so a name keeps to characters that need none.
_QUOTED_NAME = r'[^<"\\\x00-\x1f]+'
_WORD = r'[^ :,{}\[\]<"\\\x00-\x1f]+'
_BARE_NAME = f"{_WORD}( {_WORD})*"
_SCALAR = re.compile("[-+.0-9a-zE]*")
_CLOSING = {"{": "}", "[": "]"}


class _Gemma4(ToolFormat):
    @property
    def words(self) -> list[str]:
        return [*super().words, _QUOTE]

    def write_arguments(self, shape: Shape, lark: Lark) -> str:
        with _ValueWriter(lark) as writer:
            ways = [writer.sorted_members(each, "") for each in shape.objects if each.is_possible]
        return lark.rule("gap " + either(way or '""' for way in ways) + " gap")

    def make_reader(self, shape: Shape) -> ArgumentReader:
        return _read_arguments


class _ValueWriter(JsonWriter):
    def sorted_members(self, shape: ObjectShape, closing: str) -> str:
        """The template sorts the names, in the tools that it shows and in past calls."""
        properties = {n: shape.properties[n] for n in sorted(shape.properties, key=str.lower)}
        return self.members(replace(shape, properties=properties), self._name, self._other, closing)

    def _object(self, shape: ObjectShape) -> str:
        return self.sorted_members(shape, '"}"')

    def _name(self, name: str) -> str:
        if re.fullmatch(_BARE_NAME, name):
            return f"{literal(f'{name}:')} gap"
        return f'{self._texts([name])} ":" gap'

    def _other(self, terminal: str) -> str:
        bare = self._lark.lexeme(f'({terminal} & /{_BARE_NAME}/) ":"')
        quoted = self._quoted(f"({terminal} & /{_QUOTED_NAME}/)")
        return f'({bare} | {quoted} ":") gap'

    def _literals(self, values: Iterable[str]) -> str:
        texts, others = split_literals(values)
        ways = [self._texts(texts)] if texts else []
        if others:
            ways.append(super()._literals(others + [_NONE] * ("null" in others)))
        return either(ways)

    def _string(self, shape: StringShape) -> str:
        return self._quoted(f"({shape.write_raw()} & {_WITHOUT_QUOTE})")

    def _texts(self, texts: list[str]) -> str:
        for text in texts:
            check_lacks(_QUOTE, text)
        return self._quoted(either(map(literal, texts)))

    def _quoted(self, terminal: str) -> str:
        quote = self._lark.word(_QUOTE)
        if self._lark.any_token_of([_QUOTE]):
            return f"{quote} {self._lark.lexeme(terminal)} {quote}"
        return self._lark.lexeme(f"{quote} {terminal} {quote}")


def _read_arguments(cursor: Cursor, write: Write) -> Parsing[None]:
    """This keeps a stack, since values may be too deep for recursion."""
    write("{")
    closings, is_at_name = ["}"], True
    while True:
        yield from cursor.take_whitespace()
        mark = yield from cursor.peek()
        if mark == closings[-1]:
            write(closings.pop())
            if not closings:
                return
            yield from cursor.take(mark)
            is_at_name = False
        elif is_at_name:
            if not (yield from _read_name(cursor, write)):
                return
            is_at_name = False
        elif (yield from cursor.take(",")):
            write(", ")
            is_at_name = closings[-1] == "}"
        elif (yield from cursor.take(*_CLOSING)):
            write(mark)
            closings.append(_CLOSING[mark])
            is_at_name = mark == "{"
        elif (yield from cursor.take(_QUOTE)):
            if not (yield from read_string(cursor, _QUOTE, write)):
                return
        elif (yield from cursor.take(_NONE)):
            write("null")
        elif mark and _SCALAR.fullmatch(mark):
            yield from cursor.copy_run(_SCALAR, write)
        else:
            return


def _read_name(cursor: Cursor, write: Write) -> Parsing[bool]:
    if (yield from cursor.take(_QUOTE)):
        is_whole = yield from read_string(cursor, _QUOTE, write)
        yield from cursor.take(":")
    elif (yield from cursor.peek()) in ("", _QUOTE[0]):
        return False
    else:
        is_whole = yield from read_string(cursor, ":", write)
    write(": " if is_whole else "")
    return is_whole


GEMMA4 = _Gemma4(
    openers=("<|tool_call>",),
    before_name=("call:",),
    after_name=("{",),
    after_arguments=("}", "<tool_call|>"),
    separator=("<|tool_call>",),
    stop_token="<|tool_response>",
    has_gaps=False,
    quotes_names=False,
)


def is_gemma4(template: str) -> bool:
    return "<|tool_call>" in template and "<tool_call|>" in template
