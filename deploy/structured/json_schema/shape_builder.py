"""Works out the shape of the values that a normalised schema allows.

A keyword that is not read here is relaxed: the shape allows more, and the validator checks it.
"""

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.json_schema import limits
from eyrie.deploy.structured.json_schema.limits import SchemaBudget, SchemaError
from eyrie.deploy.structured.json_schema.normalize import TYPES
from eyrie.deploy.structured.json_schema.numbers import is_within_bounds, write_number
from eyrie.deploy.structured.json_schema.shapes import (
    ArrayShape,
    Count,
    ObjectShape,
    Shape,
    StringShape,
)
from eyrie.deploy.structured.json_schema.strings import Strings

Schema = JsonObject | bool

# A tool takes only the arguments that it lists, unless one of these keywords mentions others.
_ALLOW_OTHERS = {
    *("additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("unevaluatedProperties", "dependentRequired", "dependentSchemas", "if"),
}
_ARGUMENTS: JsonObject = {"type": ["object"]}


def build_content(schema: JsonObject, budget: SchemaBudget) -> Shape:
    return _require_possible(_Builder(schema, budget).build([schema]))


def build_arguments(schema: JsonObject, budget: SchemaBudget, is_strict: bool) -> Shape:
    """Unless `is_strict`, a required argument that nothing satisfies may have any value."""
    builder = _Builder(schema, budget)
    shape = builder.build([schema, _ARGUMENTS])
    if not (shape.is_possible or is_strict):
        anything = builder.build([])
        for each in shape.objects:
            impossible = [name for name in each.required if not each.properties[name].is_possible]
            each.properties.update(dict.fromkeys(impossible, anything))
            shape.is_possible |= each.is_possible
    return _require_possible(shape)


def _require_possible(shape: Shape) -> Shape:
    if not shape.is_possible:
        raise SchemaError("no value satisfies it")
    return shape


class _Builder:
    """A shape stands for a set of schemas that all apply to one value.

    It is built once for each set.
    """

    def __init__(self, root: JsonObject, budget: SchemaBudget) -> None:
        self._defs, self._budget, self._strings = root["$defs"], budget, Strings(budget)
        # Keyed by the schemas' identities. The schemas are kept too, so that no identity is reused.
        self._shapes: dict[frozenset[int], tuple[Shape, Sequence[Schema]]] = {}
        self._unfilled: list[tuple[Shape, Sequence[Schema]]] = []

    def build(self, schemas: Sequence[Schema]) -> Shape:
        root = self._shape_of(schemas)
        while self._unfilled:
            shape, own = self._unfilled.pop()
            for alternative in self._alternatives(own):
                self._add(shape, alternative)
        shapes = [shape for shape, _ in self._shapes.values()]
        nested = {s for s, own in self._shapes.values() if own and (s.arrays or s.objects)}
        limits.NESTING.check(sum(not nested.isdisjoint(shape.parts) for shape in shapes))
        self._mark_possible(shapes)
        return root

    def _shape_of(self, schemas: Iterable[Schema]) -> Shape:
        own = [self._follow(each) for each in schemas if each not in (True, {})]
        self._budget.spend(limits.SUBSCHEMAS, 1 + len(own))
        if (key := frozenset(map(id, own))) not in self._shapes:
            self._shapes[key] = Shape(), own
            self._unfilled.append(self._shapes[key])
        return self._shapes[key][0]

    def _follow(self, schema: Schema) -> Schema:
        """All the plain references to one definition share its shape."""
        is_plain = isinstance(schema, dict) and schema.keys() == {"$ref"}
        return self._target_of(schema) if is_plain else schema

    def _target_of(self, schema: Any) -> Any:
        return self._defs[schema["$ref"].removeprefix("#/$defs/")]

    def _mark_possible(self, shapes: list[Shape]) -> None:
        """Mark the shapes that some value has.

        One that must always contain itself stays unmarked.
        """
        has_changed = True
        while has_changed:
            self._budget.deadline.check()
            has_changed = False
            for shape in reversed(shapes):
                if not shape.is_possible and (
                    shape.literals
                    or shape.numbers
                    or shape.strings
                    or any(each.is_possible for each in shape.arrays)
                    or any(each.is_possible for each in shape.objects)
                ):
                    shape.is_possible = has_changed = True

    def _alternatives(self, schemas: Sequence[Schema]) -> Iterator[list[JsonObject]]:
        """For each choice among the unions, all the schemas that then apply."""
        # Each choice has the schemas so far, the new ones, the open unions and the product of their
        # sizes.
        choices: list[tuple[list[JsonObject], Sequence[Schema], list[list[Schema]], int]]
        choices, count = [([], schemas, [], 1)], 0
        while choices:
            known, new, unions, product = choices.pop()
            if (found := self._flatten(known, new)) is None:
                continue
            for union in (each[key] for each in found for key in ("anyOf", "oneOf") if key in each):
                if not unions:
                    unions, product = [union], len(union)
                elif product * len(union) <= limits.MAX_COMBINATIONS:
                    unions, product = [*unions, union], product * len(union)
            if unions:
                choices += [(known + found, [way], unions[1:], product) for way in unions[0][::-1]]
            else:
                limits.MEMBERS.check(count := count + 1)
                yield known + found

    def _flatten(self, known: list[JsonObject], new: Sequence[Schema]) -> list[JsonObject] | None:
        """The new schemas and those under their `$ref` and `allOf`. None if one allows nothing."""
        seen, found, stack = set(map(id, known)), [], list(new[::-1])
        self._budget.spend(limits.SUBSCHEMAS, len(known))
        while stack:
            self._budget.spend(limits.SUBSCHEMAS)
            schema = stack.pop()
            if schema is True or id(schema) in seen:
                continue
            if schema is False or schema.get("not") in (True, {}):
                return None
            seen.add(id(schema))
            found.append(schema)
            stack += schema.get("allOf", [])[::-1]
            stack += [self._target_of(schema)] if "$ref" in schema else []
        return found

    def _add(self, shape: Shape, schemas: list[JsonObject]) -> None:
        types = _types_of(schemas)
        if (values := _values_of(schemas)) is not None:
            self._add_values(shape, [v for v in values if _type_of(v) in types], schemas)
            return
        shape.literals += ["null"] * ("null" in types) + ["true", "false"] * ("boolean" in types)
        if "integer" in types and (number := write_number(schemas, "number" not in types)):
            shape.numbers.append(number)
        if "string" in types and (string := self._strings.write_value(schemas)):
            write_raw = cache(partial(self._strings.write_raw, schemas))
            shape.strings.append(StringShape(string, write_raw))
        if "array" in types:
            shape.arrays.append(self._array(schemas))
        if "object" in types:
            shape.objects.append(self._object(schemas))

    def _add_values(self, shape: Shape, values: list[Any], schemas: list[JsonObject]) -> None:
        self._budget.spend(limits.SUBSCHEMAS, len(values))
        string = self._strings.write_value(schemas)
        for value in values:
            match value:
                case list():
                    exact = {"prefixItems": [{"const": item} for item in value], "items": False}
                    shape.arrays.append(self._array([exact | {"minItems": len(value)}, *schemas]))
                case dict():
                    exact = {"properties": {name: {"const": v} for name, v in value.items()}}
                    exact |= {"required": list(value), "additionalProperties": False}
                    shape.objects.append(self._object([exact, *schemas]))
                case str() if not (string and self._strings.matches(string, value)):
                    pass
                case bool() | str() | None:
                    shape.literals.append(json.dumps(value, ensure_ascii=False))
                case _ if is_within_bounds(value, schemas):
                    shape.literals.append(json.dumps(value))
            limits.MEMBERS.check(len(shape.arrays) + len(shape.objects))

    def _array(self, schemas: list[JsonObject]) -> ArrayShape:
        def item(at: int) -> Shape:
            return self._shape_of(
                own[at] if at < len(own := each.get("prefixItems", ())) else each.get("items", True)
                for each in schemas
            )

        length = max((len(each.get("prefixItems", ())) for each in schemas), default=0)
        limits.MEMBERS.check(length)
        is_unique = any(each.get("uniqueItems") for each in schemas)
        prefix = [item(at) for at in range(length)]
        return ArrayShape(prefix, item(length), _count_of(schemas, "Items"), is_unique)

    def _object(self, schemas: list[JsonObject]) -> ObjectShape:
        listed = [name for each in schemas for name in each.get("properties", ())]
        required = [name for each in schemas for name in each.get("required", ())]
        for name in set(required).difference(listed):
            self._budget.spend_on_text(name)
        namings = list(self._alternatives([each.get("propertyNames", True) for each in schemas]))
        choices = [_values_of(naming) for naming in namings]
        chosen = [name for names in choices for name in names or () if isinstance(name, str)]
        is_closed = _are_all_arguments_listed(schemas)
        if None not in choices and len(chosen) <= limits.MEMBERS.most:
            names, is_closed = list(dict.fromkeys([*listed, *required, *chosen])), True
        else:
            names = list(dict.fromkeys([*listed, *required]))
        limits.MEMBERS.check(len(names))
        properties = {
            name: self._shape_of(part for each in schemas for part in self._applying(each, name))
            for name in names
        }
        naming = namings[0] if len(namings) == 1 else []
        others = {} if is_closed else self._others(schemas, naming, names)
        count = _count_of(schemas, "Properties")
        return ObjectShape(properties, frozenset(required), others, count)

    def _applying(self, schema: JsonObject, name: str) -> list[Schema]:
        """The subschemas of `schema` that its property `name` must fit."""
        parts = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        for pattern, part in _patterns_of(schema).items():
            if (is_found := self._strings.finds(pattern, name)) is not False:
                parts.append(part if is_found else True)
        return parts or [schema.get("additionalProperties", True)]

    def _others(
        self, schemas: list[JsonObject], naming: list[JsonObject], taken: list[str]
    ) -> dict[str, Shape]:
        """The shapes of unlisted properties.

        A name that matches two patterns may satisfy either.
        """
        kinds: list[tuple[str | None, list[Schema]]] = []
        plain = [s.get("additionalProperties", True) for s in schemas if not _patterns_of(s)]
        patterns = [pair for each in schemas for pair in _patterns_of(each).items()]
        banned = [pattern for pattern, part in patterns if part is False]
        for pattern, part in patterns:
            name = self._strings.write_name([*naming, {"pattern": pattern}], taken, banned)
            kinds.append((name, [part, *plain]))
        rest = [each.get("additionalProperties", True) for each in schemas]
        if False not in rest:
            kinds.append((self._strings.write_name(naming, taken, [p for p, _ in patterns]), rest))
        others: dict[str, Shape] = {}
        for name, parts in kinds:
            if name:  # patterns that were relaxed share one
                others[name] = self._shape_of([] if name in others else parts)
        return others


def _are_all_arguments_listed(schemas: list[JsonObject]) -> bool:
    keywords = {keyword for each in schemas for keyword in each}
    is_arguments = any(each is _ARGUMENTS for each in schemas)
    return is_arguments and "properties" in keywords and not keywords & _ALLOW_OTHERS


def _patterns_of(schema: JsonObject) -> JsonObject:
    patterns: JsonObject = schema.get("patternProperties", {})
    return patterns if len(patterns) <= limits.MAX_PATTERN_PROPERTIES else {"": True}


def _types_of(schemas: list[JsonObject]) -> set[str]:
    """The types that all the schemas allow. "number" implies "integer"."""
    types = set(TYPES)
    for own in (each["type"] for each in schemas if "type" in each):
        types &= {*own, "integer"} if "number" in own else set(own)
    return types


def _type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _values_of(schemas: list[JsonObject]) -> list[Any] | None:
    """The values that every `enum` and `const` allows, or None if there is neither."""
    lists = [each["enum"] for each in schemas if "enum" in each]
    lists += [[each["const"]] for each in schemas if "const" in each]
    if not lists:
        return None
    first, *others = ({_identity(value): value for value in values} for values in lists)
    return [value for key, value in first.items() if all(key in other for other in others)]


def _identity(value: object) -> Hashable:
    """A key under which values are equal as JSON has it: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((name, _identity(part)) for name, part in value.items())
    if isinstance(value, list):
        return "array", *map(_identity, value)
    return isinstance(value, bool), value


def _count_of(schemas: list[JsonObject], of: str) -> Count:
    def given(keyword: str) -> list[int]:
        counts = (int(each[keyword]) for each in schemas if keyword in each)
        return [count for count in counts if count <= limits.MAX_COUNT]

    return Count(max(given(f"min{of}"), default=0), min(given(f"max{of}"), default=None))
