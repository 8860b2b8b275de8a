"""Finds what a `$ref` means within its own schema. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from eyrie.deploy.json_values import JsonObject

_MAX_URI_LENGTH = 2000


class References:
    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._named: dict[str, Any] = {"": root}  # by URI
        self._bases: dict[int, str] = {}  # the URI around each subschema, by its identity
        self._index(root, "")

    def resolve(self, ref: str, holder: JsonObject) -> Any:
        """Raises LookupError. `holder` is the subschema that has the reference."""
        address, _, fragment = ref.partition("#")
        uri = _join(self._bases[id(holder)], address)
        anchor, *steps = unquote(fragment).split("/")
        with suppress(LookupError):
            return _descend(self._named[f"{uri}#{anchor}" if anchor else uri], steps)
        if address or anchor:
            raise LookupError(ref)
        # Some generators give every subschema an `$id`, but still mean the root.
        return _descend(self._root, steps)

    def _index(self, value: object, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id"), str):
                address, _, anchor = name.partition("#")
                base = _join(base, address)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
            for keyword in "$anchor", "$dynamicAnchor":
                if isinstance(name := value.get(keyword), str):
                    self._named[f"{base}#{name}"] = value
            self._bases[id(value)] = base
            value = list(value.values())
        if isinstance(value, list | tuple):
            for part in value:
                self._index(part, base)


def _join(base: str, address: str) -> str:
    with suppress(ValueError):
        address = urljoin(base, address)
    return address[:_MAX_URI_LENGTH]


def _descend(found: Any, steps: list[str]) -> Any:
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (TypeError, ValueError):
            raise LookupError(key) from None
    return found
