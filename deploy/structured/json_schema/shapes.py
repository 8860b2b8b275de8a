"""A `Shape` is what a grammar can enforce of a schema, with all of its keywords merged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False)
class Shape:
    """Shapes refer to one another, in cycles where a schema is recursive."""

    literals: list[str] = field(default_factory=list)  # scalars, as JSON
    numbers: list[str] = field(default_factory=list)  # as Lark
    strings: list["StringShape"] = field(default_factory=list)
    arrays: list["ArrayShape"] = field(default_factory=list)
    objects: list["ObjectShape"] = field(default_factory=list)
    is_possible: bool = False  # some value has this shape

    @property
    def parts(self) -> Iterator["Shape"]:
        for array in self.arrays:
            yield from (*array.prefix, array.items)
        for each in self.objects:
            yield from (*each.properties.values(), *each.others.values())


@dataclass(frozen=True)
class StringShape:
    lexeme: str  # Lark for the string as JSON
    write_raw: Callable[[], str]  # gives a terminal for it without quotes or escapes


@dataclass(frozen=True)
class Count:
    least: int = 0
    most: int | None = None

    def allows_one_of(self, least: int, most: int | None) -> bool:
        tops = [top for top in (self.most, most) if top is not None]
        return all(max(self.least, least) <= top for top in tops)


@dataclass(frozen=True)
class ArrayShape:
    prefix: list[Shape]
    items: Shape  # after the prefix
    count: Count
    is_unique: bool

    @property
    def max_possible(self) -> int | None:
        shapes = enumerate([*self.prefix, self.items])
        return next((at for at, shape in shapes if not shape.is_possible), None)

    @property
    def is_possible(self) -> bool:
        return self.count.allows_one_of(0, self.max_possible)


@dataclass(frozen=True)
class ObjectShape:
    properties: dict[str, Shape]
    required: frozenset[str]
    others: dict[str, Shape]  # by a terminal for their names, without the quotes
    count: Count

    @property
    def is_possible(self) -> bool:
        possible = {name for name, shape in self.properties.items() if shape.is_possible}
        is_open = any(shape.is_possible for shape in self.others.values())
        most = None if is_open else len(possible)
        return self.required <= possible and self.count.allows_one_of(len(self.required), most)
