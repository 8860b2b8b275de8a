"""Rewrites a schema of any draft, or of OpenAPI, as JSON Schema 2020-12.

The grammar and the validator both work from the result, so they cannot read a schema differently.
"""

import math
import re
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any

from eyrie.deploy.json_values import JsonObject
from eyrie.deploy.structured.json_schema import limits
from eyrie.deploy.structured.json_schema.limits import SchemaBudget, SchemaError
from eyrie.deploy.structured.json_schema.references import References
from eyrie.deploy.structured.json_schema.regex_syntax import make_portable

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_list_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


def _is_names(value: object) -> bool:
    return _is_list_of(value, lambda name: isinstance(name, str))


# Any keyword that is not listed here is an annotation.
_HOLD_A_SCHEMA = {
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("contains", "items", "unevaluatedItems", "not", "if", "then", "else"),
}
_LIST_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP_TO_SCHEMAS = {"dependentSchemas", "patternProperties", "properties"}
_APPLY_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_COUNTS = [
    end + of for end in ("min", "max") for of in ("Contains", "Items", "Length", "Properties")
]
_HOLD_DATA: dict[str, Callable[[Any], bool]] = {
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list | tuple),
    "type": lambda value: bool(value) and _is_list_of(value, TYPES.__contains__),
    "required": _is_names,
    "dependentRequired": lambda v: isinstance(v, dict) and all(map(_is_names, v.values())),
    "uniqueItems": lambda value: isinstance(value, bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("format", "pattern"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
}
_KEYWORDS = {"$ref", *_HOLD_A_SCHEMA, *_LIST_SCHEMAS, *_MAP_TO_SCHEMAS, *_HOLD_DATA}
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_PYDANTIC_FORMATS = {f"uuid{n}": _UUID.format(n) for n in range(1, 9)}
# Beside one of these, zod's pattern says what it takes, which RFC 3339 may forbid.
_TIME_FORMATS = ("date-time", "duration", "time")


class _MalformedError(SchemaError):
    """A keyword has a value that means nothing."""


def normalize(schema: JsonObject, budget: SchemaBudget, is_strict: bool) -> JsonObject:
    """The result has no annotations, and each `$ref` in it points into its own `$defs`.

    Unless `is_strict`, a malformed keyword is left out.
    """
    return _Rewriter(schema, budget, is_strict).rewrite()


class _Rewriter:
    def __init__(self, root: JsonObject, budget: SchemaBudget, is_strict: bool) -> None:
        self._root, self._budget, self._is_strict = root, budget, is_strict
        self._references = References(root)
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}  # by identity, since many `$ref`s may name one target
        # The current target's `$ref`s that are inside no object or array.
        self._bare_refs: set[int] = set()

    def rewrite(self) -> JsonObject:
        result: JsonObject = self._rewrite(self._root, is_bare=False)
        defs, bare_refs = {}, dict[int, set[int]]()
        for number, target in enumerate(self._targets):  # rewriting a target may add more
            self._bare_refs = bare_refs[number] = set()
            defs[str(number)] = self._rewrite(target, is_bare=True)
        try:
            TopologicalSorter(bare_refs).prepare()
        except CycleError:
            if self._is_strict:
                raise SchemaError("a $ref leads to itself, within no object or array") from None
        return result | {"$defs": defs}

    def _rewrite(self, schema: object, is_bare: bool) -> Any:
        self._budget.spend(limits.CONSTRAINTS)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            if self._is_strict:
                raise SchemaError("a subschema is neither an object nor a boolean")
            return True
        result: JsonObject = {}
        for keyword, value in _modernise(schema).items():
            try:
                if keyword == "$ref":
                    result[keyword] = self._refer(value, schema, is_bare)
                else:
                    result[keyword] = self._rewrite_value(keyword, value, is_bare)
            except _MalformedError:
                if self._is_strict:
                    raise
        return {"anyOf": [result, {"type": ["null"]}]} if schema.get("nullable") is True else result

    def _rewrite_value(self, keyword: str, value: Any, is_bare: bool) -> Any:
        is_bare &= keyword in _APPLY_IN_PLACE
        if keyword in _HOLD_A_SCHEMA and isinstance(value, dict | bool):
            return self._rewrite(value, is_bare)
        if keyword in _LIST_SCHEMAS and isinstance(value, list | tuple) and value:
            limits.MEMBERS.check(len(value))
            return [self._rewrite(part, is_bare) for part in value]
        if keyword in _MAP_TO_SCHEMAS and isinstance(value, dict):
            limits.MEMBERS.check(len(value))
            self._budget.spend(limits.PROPERTIES, len(value))
            names = self._copy_data(keyword, list(value))
            if keyword == "patternProperties":
                names = map(make_portable, names)
            parts = [self._rewrite(part, is_bare) for part in value.values()]
            return dict(zip(names, parts, strict=True))
        if keyword not in _HOLD_DATA or not _HOLD_DATA[keyword](value):
            raise _MalformedError(f"the keyword {keyword!r} cannot be {value!a:.64}")
        value = self._copy_data(keyword, value)
        if keyword in ("required", "type"):
            return list(dict.fromkeys(value))
        return make_portable(value) if keyword == "pattern" else value

    def _copy_data(self, keyword: str, value: object) -> Any:
        if isinstance(value, list | tuple | dict) and keyword not in ("type", *_MAP_TO_SCHEMAS):
            self._budget.spend(limits.CONSTRAINTS, len(value))
        match value:
            case dict() if _is_names(list(value)):
                pairs = value.items()
                return {self._copy_data(keyword, k): self._copy_data(keyword, v) for k, v in pairs}
            case list() | tuple():
                return [self._copy_data(keyword, item) for item in value]
            case str() if re.search("[\ud800-\udfff]", value):
                raise _MalformedError(f"{keyword} has half of a surrogate pair")
            case str() if keyword in ("const", "enum", "properties"):
                self._budget.spend_on_text(value)
            case _ if not (_is_number(value) or isinstance(value, str | bool | None)):
                raise _MalformedError(f"{keyword} has a value that is not JSON")
        return value

    def _refer(self, ref: object, holder: JsonObject, is_bare: bool) -> str:
        if not isinstance(ref, str):
            raise _MalformedError("a $ref is not a string")
        try:
            target = self._references.resolve(ref, holder)
        except LookupError:
            message = f"the $ref {ref[:80]!a} points at nothing in the schema; put it in $defs"
            raise _MalformedError(message) from None
        number = self._numbers.setdefault(id(target), len(self._targets))
        if number == len(self._targets):
            self._targets.append(target)
        if is_bare:
            self._bare_refs.add(number)
        return f"#/$defs/{number}"


def _modernise(given: JsonObject) -> JsonObject:
    """One schema's keywords as 2020-12 spells them. Some SDKs write null for "not set"."""
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = [kind.lower()]
    for keyword in "$dynamicRef", "$recursiveRef":
        if keyword in schema:
            schema.setdefault("$ref", schema[keyword])
    if isinstance(schema.get("items"), list | tuple):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    if schema.get("prefixItems") in ([], ()):
        del schema["prefixItems"]
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # draft 3 has it on each property
        del schema["required"]
    if isinstance(parts := schema.get("properties"), dict):
        marked = [k for k, v in parts.items() if isinstance(v, dict) and v.get("required") is True]
        if marked and _is_names(listed := schema.get("required", [])):
            schema["required"] = [*listed, *marked]
    if isinstance(dependencies := schema.get("dependencies"), dict):
        names = {key: value for key, value in dependencies.items() if _is_names(value)}
        schema["dependentRequired"] = names
        schema["dependentSchemas"] = {k: v for k, v in dependencies.items() if k not in names}
    if isinstance(name := schema.get("format"), str):
        if name in _PYDANTIC_FORMATS:
            schema.setdefault("pattern", _PYDANTIC_FORMATS[name])
        elif name in _TIME_FORMATS and "pattern" in schema:
            del schema["format"]
    return {keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}
