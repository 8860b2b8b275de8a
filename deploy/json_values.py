"""Reads half of a surrogate pair as U+FFFD. JavaScript leaves one where it cuts an emoji in two."""

import re
from typing import Any

JsonObject = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_lone_surrogates(value: Any) -> Any:
    """In the strings and keys of a JSON value. A string that has none is shared, not copied."""
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list | tuple):
        return list(map(replace_lone_surrogates, value))
    if isinstance(value, dict):
        return {replace_lone_surrogates(k): replace_lone_surrogates(v) for k, v in value.items()}
    return value
