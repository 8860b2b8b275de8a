"""Writes the Lark grammar of a `Shape`. llguidance's own JSON grammar fixes the property order."""

import json
from collections.abc import Callable

from eyrie.deploy.structured.json_schema.members import write_members
from eyrie.deploy.structured.json_schema.shapes import ArrayShape, ObjectShape, Shape
from eyrie.deploy.structured.lark import Lark, either, literal, quoted, repeat

_MAX_UNIQUE_VALUES = 48  # each takes one bit of a rule's parameter


def write_json(shape: Shape, lark: Lark) -> str:
    with JsonWriter(lark) as writer:
        return writer.value(shape)


class JsonWriter:
    """A context manager that defines its rules on exit, as shapes may be too deep for recursion."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._names: dict[Shape, str] = {}
        self._undefined: list[Shape] = []

    def __enter__(self) -> "JsonWriter":
        return self

    def __exit__(self, *_: object) -> None:
        while self._undefined:
            shape = self._undefined.pop()
            ways = self._scalars(shape)
            ways += [f'"[" gap {self._items(each)}' for each in shape.arrays if each.is_possible]
            ways += [f'"{{" gap {self._object(each)}' for each in shape.objects if each.is_possible]
            self._lark.define(self._names[shape], " | ".join(ways))

    def value(self, shape: Shape) -> str:
        if not (shape.arrays or shape.objects):
            return self._lark.rule(" | ".join(self._scalars(shape)))
        if shape not in self._names:
            self._names[shape] = self._lark.new_name()
            self._undefined.append(shape)
        return self._names[shape]

    def members(
        self,
        shape: ObjectShape,
        write_name: Callable[[str], str],
        write_other: Callable[[str], str],
        closing: str,
    ) -> str:
        """`write_name` and `write_other` give all that precedes a value, or "" to omit a member."""
        listed = {
            name: f"{lead} {self.value(value)}"
            for name, value in shape.properties.items()
            if value.is_possible and (lead := write_name(name))
        }
        others = [
            f"{lead} {self.value(value)}"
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
        )

    def _scalars(self, shape: Shape) -> list[str]:
        literals = [either(map(literal, dict.fromkeys(shape.literals)))] if shape.literals else []
        return [self._lark.lexeme(body) for body in dict.fromkeys(literals + shape.lexemes)]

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
        values = [literal(each) for each in dict.fromkeys(items.literals)]
        is_listed = not (items.lexemes or items.arrays or items.objects)
        if shape.is_unique and is_listed and least <= len(values) <= _MAX_UNIQUE_VALUES:
            return write_members(self._lark, optional=values, count=shape.count, closing='"]"')
        others = [self.value(items)] if items.is_possible else []
        return write_members(self._lark, others=others, count=shape.count, closing='"]"')

    def _tuple(self, shape: ArrayShape) -> str:
        comma, least = self._lark.rule('gap "," gap'), shape.count.least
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
