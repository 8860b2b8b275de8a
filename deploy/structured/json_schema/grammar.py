"""Writes the Lark grammar of a `Shape`. llguidance's own JSON grammar fixes the property order."""

import json
from collections.abc import Callable, Iterable
from typing import Self

from eyrie.deploy.structured.json_schema.members import COMMA, write_members
from eyrie.deploy.structured.json_schema.shapes import ArrayShape, ObjectShape, Shape, StringShape
from eyrie.deploy.structured.lark import Lark, either, literal, quoted, repeat

_MAX_UNIQUE_VALUES = 48  # each takes one bit of a rule's parameter


def write_json(shape: Shape, lark: Lark) -> str:
    with JsonWriter(lark) as writer:
        return writer.value(shape)


class JsonWriter:
    """A context manager that defines its rules on exit, as shapes may be too deep for recursion.

    A syntax that differs from JSON in its scalars or names overrides how those are written.
    """

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._names: dict[Shape, str] = {}
        self._undefined: list[Shape] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._undefined:
            shape = self._undefined.pop()
            ways = self._scalars(shape)
            ways += [f'"[" gap {self._items(each)}' for each in shape.arrays if each.is_possible]
            ways += [f'"{{" gap {self._object(each)}' for each in shape.objects if each.is_possible]
            self._lark.define(self._names[shape], " | ".join(ways))

    def value(self, shape: Shape) -> str:
        if shape in self._names:
            return self._names[shape]
        if shape.arrays or shape.objects:
            self._names[shape] = self._lark.new_name()
            self._undefined.append(shape)
        else:
            self._names[shape] = self._lark.rule(" | ".join(self._scalars(shape)))
        return self._names[shape]

    def members(
        self,
        shape: ObjectShape,
        write_name: Callable[[str], str],
        write_other: Callable[[str], str],
        closing: str,
        write_value: Callable[[Shape], str] | None = None,
        separator: str = COMMA,
    ) -> str:
        """`write_name` and `write_other` give all that precedes a value, or "" to omit a member."""
        write_value = write_value or self.value
        listed = {
            name: f"{lead} {write_value(value)}"
            for name, value in shape.properties.items()
            if value.is_possible and (lead := write_name(name))
        }
        others = [
            f"{lead} {write_value(value)}"
            for terminal, value in shape.others.items()
            if value.is_possible and (lead := write_other(terminal))
        ]
        return write_members(
            self._lark,
            required=[member for name, member in listed.items() if name in shape.required],
            optional=[member for name, member in listed.items() if name not in shape.required],
            others=others,
            count=shape.count,
            closing=closing,
            separator=separator,
        )

    def _scalars(self, shape: Shape) -> list[str]:
        literals = [self._literals(dict.fromkeys(shape.literals))] if shape.literals else []
        numbers, strings = map(self._lark.lexeme, shape.numbers), map(self._string, shape.strings)
        return list(dict.fromkeys([*literals, *numbers, *strings]))

    def _literals(self, values: Iterable[str]) -> str:
        return self._lark.lexeme(either(map(literal, values)))

    def _string(self, shape: StringShape) -> str:
        return self._lark.lexeme(shape.lexeme)

    def _object(self, shape: ObjectShape) -> str:
        colon = self._lark.rule('gap ":" gap')
        return self.members(
            shape,
            lambda name: f"{literal(json.dumps(name, ensure_ascii=False))} {colon}",
            lambda terminal: f"{self._lark.lexeme(quoted(terminal))} {colon}",
            '"}"',
        )

    def _items(self, shape: ArrayShape) -> str:
        items, least = shape.items, shape.count.least
        if shape.prefix:
            return self._tuple(shape)
        values = list(dict.fromkeys(items.literals))
        is_listed = not (items.numbers or items.strings or items.arrays or items.objects)
        if shape.is_unique and is_listed and least <= len(values) <= _MAX_UNIQUE_VALUES:
            optional = [self._literals([each]) for each in values]
            return write_members(self._lark, optional=optional, count=shape.count, closing='"]"')
        others = [self.value(items)] if items.is_possible else []
        return write_members(self._lark, others=others, count=shape.count, closing='"]"')

    def _tuple(self, shape: ArrayShape) -> str:
        comma, least = self._lark.rule(COMMA), shape.count.least
        tops = [top for top in (shape.count.most, shape.max_possible) if top is not None]
        prefix = shape.prefix[: (most := min(tops, default=None))]
        if not prefix:
            return '"]"'
        tail = '""'
        if most != len(prefix):
            counts = max(least - len(prefix), 0), most and most - len(prefix)
            tail = repeat(f"({comma} {self.value(shape.items)})", *counts)
        # One rule for each length, which is flat where nested optional items would be deep.
        heads = [self.value(prefix[0])]
        for item in prefix[1:]:
            heads.append(self._lark.rule(f"{heads[-1]} {comma} {self.value(item)}"))
        ways = [*heads[max(least - 1, 0) : -1], f"{heads[-1]} {tail}"]
        some = f'{either(ways)} gap "]"'
        return some if least else either([some, '"]"'])
