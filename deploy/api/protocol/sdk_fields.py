"""Finds a value that each SDK keeps under a key of its own."""

from typing import Any

Fields = dict[str, Any]


def first_of(fields: Fields, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key)), None)


def nested_in(part: Fields, *keys: str) -> Fields:
    """The object under one of the keys, or else the part itself."""
    return next((part[key] for key in keys if isinstance(part.get(key), dict)), part)
