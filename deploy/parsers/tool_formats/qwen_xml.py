"""Qwen3.5 and Qwen3-Coder: each call is written as below.

<tool_call>
<function=f>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>

A string is raw and any other value is JSON, so only the tool's schema tells 42 from "42".
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write
from eyrie.deploy.parsers.tool_formats.base import ArgumentReader, ToolFormat
from eyrie.deploy.parsers.tool_formats.raw_strings import (
    check_lacks,
    escape,
    read_string,
    split_literals,
    write_piece,
)
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema.grammar import JsonWriter
from eyrie.deploy.structured.json_schema.shapes import ObjectShape, Shape
from eyrie.deploy.structured.lark import Lark, either, literal

_START, _AFTER_NAME, _END_TAG = "<parameter=", ">\n", "</parameter>"
_END = f"\n{_END_TAG}"  # within a line, the tag is part of the value
_LINE = write_piece(_END)
_LINES = rf'({_LINE} ("\n" {_LINE})*)'
_END_OF_CALL = "</function>"
_MADE_UP_NAME = r'/[^<>"\\\x00-\x1f]+/'
# Qwen3.5's template writes these as Python does, unless they are nested.
_JSON_OF = {"True": "true", "False": "false", "None": "null"}


class _QwenXml(ToolFormat):
    def write_arguments(self, shape: Shape, lark: Lark) -> str:
        with _ParameterWriter(lark) as writer:
            ways = [writer.parameters(each) for each in shape.objects if each.is_possible]
        return lark.rule(either(way or '""' for way in ways))

    def make_reader(self, shape: Shape) -> ArgumentReader:
        return _ParameterReader([each for each in shape.objects if each.is_possible]).read


class _ParameterWriter(JsonWriter):
    def __init__(self, lark: Lark) -> None:
        super().__init__(lark)
        # Many parameters may share one shape.
        self.non_string, self._write_value = cache(self._non_string), cache(self._value)

    def parameters(self, shape: ObjectShape) -> str:
        return self.members(shape, self.name, self.other, "", self._write_value, separator="gap")

    def name(self, name: str) -> str:
        check_lacks(_AFTER_NAME, name)
        return literal(_START + name + _AFTER_NAME)

    def other(self, terminal: str) -> str:
        lead = f"{literal(_START)} ({terminal} & {_MADE_UP_NAME}) {literal(_AFTER_NAME)}"
        return "" if ByteMatcher.of_lexeme(lead).error else self._lark.lexeme(lead)

    def _value(self, shape: Shape) -> str:
        texts, _ = split_literals(shape.literals)
        for text in texts:
            check_lacks(_END, f"\n{text}")
        strings = [self._raw(each.write_raw()) for each in shape.strings]
        strings += [f"{either(map(literal, texts))} {literal(_END)}"] if texts else []
        # The lexer never backtracks, so a string's lexeme includes its end.
        ways = [*map(self._lark.lexeme, strings), self.non_string(shape)]
        return self._lark.rule(either(filter(None, ways)))

    def _raw(self, terminal: str) -> str:
        """An empty string may leave out its line."""
        return rf'(({terminal} & {_LINES}) "\n" | {terminal} & "") {literal(_END_TAG)}'

    def _non_string(self, shape: Shape) -> str:
        """The values other than strings, with their end, or "" if there are none."""
        texts, others = split_literals(shape.literals)
        others += [word for word, same in _JSON_OF.items() if same in others and word not in texts]
        containers = any(each.is_possible for each in shape.arrays) or any(
            each.is_possible for each in shape.objects
        )
        if not (others or shape.numbers or containers):
            return ""
        return f"{self.value(replace(shape, literals=others, strings=[]))} {literal(_END)}"


class _ParameterReader:
    """A value that its schema allows both as a string and as something else is the latter."""

    def __init__(self, objects: list[ObjectShape]) -> None:
        self._may_be_string = _find_strings(objects)
        lark, ways = Lark({}), []
        with _ParameterWriter(lark) as writer:
            for each in objects:
                listed = (pair for pair in each.properties.items() if self._may_be_string(pair[0]))
                leads = [(writer.name(name), shape) for name, shape in listed]
                leads += [(writer.other(names), shape) for names, shape in each.others.items()]
                ways += [f"{lead} {v}" for lead, s in leads if lead and (v := writer.non_string(s))]
        self._non_strings = ByteMatcher.of_grammar(lark.finish(either(ways))) if ways else None

    def read(self, cursor: Cursor, write: Write) -> Parsing[None]:
        write("{")
        comma = ""
        while (yield from cursor.take(_START)):
            pieces: list[str] = []
            if not (yield from cursor.copy_until([_AFTER_NAME], pieces.append)):
                return
            name = "".join(pieces)
            write(f'{comma}"{escape(name)}": ')
            if not (yield from self._read_value(name, cursor, write)):
                return
            yield from cursor.take_whitespace()
            comma = ", "
        cursor.release()
        if (
            yield from cursor.take(_END_OF_CALL)
        ):  # those that were cut off must not pass for whole
            write("}")
        cursor.put_back()

    def _read_value(self, name: str, cursor: Cursor, write: Write) -> Parsing[bool]:
        is_string = self._may_be_string(name) and (yield from self._is_string(name, cursor))
        if is_string is None:
            return False
        if not is_string:
            return (yield from _read_non_string(cursor, write))
        if (yield from cursor.take(_END_TAG)):
            write('""')
            return True
        return (yield from read_string(cursor, _END, write))

    def _is_string(self, name: str, cursor: Cursor) -> Parsing[bool | None]:
        """Looks ahead until that is certain. Returns None if the value is cut off before."""
        if self._non_strings is None:
            return True
        matcher = self._non_strings.copy()
        cursor.release()
        fits = matcher.advance(_START + name + _AFTER_NAME)
        while fits and not matcher.is_complete and (text := (yield from cursor.take_arrived())):
            fits = matcher.advance(text) or matcher.is_complete
        cursor.put_back()
        if not fits:
            return True
        return False if matcher.is_complete else None


def _find_strings(objects: list[ObjectShape]) -> Callable[[str], bool]:
    """Gives a test of whether the parameter of some name may be a string."""

    @cache
    def has_string(shape: Shape) -> bool:
        return bool(shape.strings) or any(each.startswith('"') for each in shape.literals)

    listed = {n for each in objects for n, shape in each.properties.items() if has_string(shape)}
    taken = [set(each.properties) for each in objects if any(map(has_string, each.others.values()))]
    if not taken:
        return listed.__contains__
    never_other = set.intersection(*taken)
    return lambda name: name in listed or name not in never_other


def _read_non_string(cursor: Cursor, write: Write) -> Parsing[bool]:
    initial = yield from cursor.peek()
    if initial in ("[", "{"):
        yield from cursor.copy_json(write)
        return bool((yield from cursor.take(_END)))
    pieces: list[str] = []
    is_whole = yield from cursor.copy_until([_END], pieces.append)
    scalar = "".join(pieces)
    write(_JSON_OF.get(scalar, scalar) if is_whole else "")
    return is_whole


QWEN_XML = _QwenXml(
    openers=("<tool_call>",),
    before_name=("<function=",),
    after_name=(">",),
    after_arguments=(_END_OF_CALL, "</tool_call>"),
    separator=("<tool_call>",),
    quotes_names=False,
)


def is_qwen_xml(template: str) -> bool:
    return all(tag in template for tag in ("<tool_call>", "<function=", _START))
