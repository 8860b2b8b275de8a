"""Llama's other format: [f(city="Oslo", days=2), g()]. The grammar keeps each value to JSON."""

import re

from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.cursor import Cursor, Parsing, Write
from eyrie.deploy.parsers.phrases import OptionalWords
from eyrie.deploy.parsers.tool_formats.base import ArgumentReader, ToolFormat
from eyrie.deploy.parsers.tool_formats.llama import LLAMA
from eyrie.deploy.structured.byte_matcher import ByteMatcher
from eyrie.deploy.structured.json_schema.grammar import JsonWriter
from eyrie.deploy.structured.json_schema.shapes import ObjectShape, Shape
from eyrie.deploy.structured.lark import Lark, either, literal

# The characters that the parser can copy into a JSON name.
_KEYWORD = re.compile(r'[^=)"\\\x00-\x1f]*')
_MADE_UP_KEYWORD = "/[A-Za-z0-9_$.-]+/"


class _Pythonic(ToolFormat):
    def write_arguments(self, shape: Shape, lark: Lark) -> str:
        def write_name(name: str) -> str:
            return literal(f"{name}=") if _is_keyword(name) else ""

        def write_other(terminal: str) -> str:
            keyword = f'({terminal} & {_MADE_UP_KEYWORD}) "="'
            return "" if ByteMatcher.of_lexeme(keyword).error else lark.lexeme(keyword)

        objects = [_check_keywords(each) for each in shape.objects if each.is_possible]
        with JsonWriter(lark) as writer:
            ways = [writer.members(each, write_name, write_other, "") for each in objects]
        return lark.rule(either(way or '""' for way in ways))

    def make_reader(self, shape: Shape) -> ArgumentReader:
        return _read_keywords


def _read_keywords(cursor: Cursor, write: Write) -> Parsing[None]:
    write("{")
    comma = ""
    while _KEYWORD.fullmatch(initial := (yield from cursor.peek())) and initial:
        write(f'{comma}"')
        yield from cursor.copy_run(_KEYWORD, write)
        if not (yield from cursor.take("=")):
            return
        write('": ')
        yield from cursor.copy_json(write)
        yield from cursor.take_whitespace()
        yield from cursor.take(",")
        yield from cursor.take_whitespace()
        comma = ", "
    if initial == ")":  # arguments that were cut off must not pass for whole ones
        write("}")


def _is_keyword(name: str) -> bool:
    return bool(name[:1].strip() and _KEYWORD.fullmatch(name))


def _check_keywords(shape: ObjectShape) -> ObjectShape:
    for name in sorted(shape.required):
        if not _is_keyword(name):
            message = f"this model cannot write {name[:64]!r} as a keyword argument; rename it"
            raise RequestError(message, param="tools")
    return shape


PYTHONIC = _Pythonic(
    openers=LLAMA.openers,
    needs_opener=False,
    opening=("[",),
    after_name=("(",),
    after_arguments=(")",),
    separator=(",",),
    closing=("]", OptionalWords("<|python_end|>")),
    quotes_names=False,
)


def is_pythonic(template: str) -> bool:
    return "[func_name1(" in template
